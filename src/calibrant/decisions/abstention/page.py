"""What abstaining buys."""

from collections.abc import Iterator

from matplotlib.axes import Axes

from calibrant.decisions.section import Section
from calibrant.report.figures import GUIDE, INK, in_percent, legend, new_axes
from calibrant.report.formats import Results, percent, target
from calibrant.report.method_plots import colour, label
from calibrant.report.page import Headline
from calibrant.report.ranking import Ranking


class AbstentionSection(Section):
    def alarms(self) -> Iterator[Headline]:
        if (rule := self.results.get("abstention")) and not rule["certified"]:
            yield Headline("No promise", f"{_goal(rule)} could not be certified", "every row abstains")

    def headlines(self) -> Iterator[Headline]:
        if (rule := self.results.get("abstention")) and rule["certified"]:
            right = (
                "" if rule["accuracy"] is None else f"{percent(rule['accuracy'])} of those answers are right"
            )
            void = self.results.get("drift", {}).get("drifted")
            meaning = f"of rows are answered, {'but drift voids' if void else 'aiming at'} {_goal(rule)}"
            yield Headline(percent(rule["answered"]), meaning, right)

    def remarks(self, units: str = "rows") -> Iterator[tuple[str, str]]:
        if rule := self.results.get("abstention"):
            right = "" if rule["accuracy"] is None else f", {percent(rule['accuracy'])} of them correctly"
            outcome = f" On test it answered {percent(rule['answered'])} of {units}{right}."
            yield "Abstain", rule["statement"] + outcome * rule["certified"]

    def figures(self) -> Iterator[tuple[str, Axes]]:
        if self.results.get("risk_coverage"):
            yield "risk-coverage", risk_coverage(self.ranking)


SECTION = AbstentionSection


def _goal(rule: Results) -> str:
    return f"the target of {target(rule['target'])} accuracy"


def risk_coverage(ranking: Ranking) -> Axes:
    regression = ranking.results["task"] == "regression"
    axes = new_axes(
        "Rows answered, most confident first", "Mean squared error" if regression else "Wrong answers"
    )
    for name, curve in ranking.results["risk_coverage"].items():
        dot = "o" if len(curve["risk"]) == 1 else ""
        axes.plot(
            curve["coverage"], curve["risk"], marker=dot, color=colour(ranking, name), label=label(name)
        )
    if rule := ranking.results.get("abstention"):
        axes.axhline(1 - rule["target"], **GUIDE, label="most that the target allows")
        if rule["accuracy"] is not None:
            axes.plot(
                rule["answered"], 1 - rule["accuracy"], "D", color=INK, markersize=6, label="saved rule"
            )
    top = axes.get_ylim()[1]
    axes.set(xlim=(0, 1.02), ylim=(-0.02 * top, top))  # The axis would hide a curve with no errors.
    in_percent(axes.xaxis, *[] if regression else [axes.yaxis])
    legend(axes, 2)
    return axes
