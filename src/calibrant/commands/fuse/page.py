"""The page and ranking of `fuse`."""

from collections.abc import Iterator

from matplotlib.axes import Axes

from calibrant.report import method_plots
from calibrant.report.figures import BASELINE, OTHER, SELECTED, draw_estimates, in_percent, new_axes, row_axes
from calibrant.report.formats import Results, count, interval, percent
from calibrant.report.page import Headline, Page
from calibrant.report.ranking import Cell, Metric, Ranking

_FUSED = "multi-fidelity"


class ClassifierRanking(Ranking):
    ranked_by = None
    shown = (
        Metric("accuracy", "Accuracy", percent),
        Metric("auroc", "AUROC"),
        Metric("nll", "NLL"),
        Metric("ece", "ECE"),
    )
    with_intervals = ("auroc", "nll")

    @property
    def where(self) -> str:
        return "on test" if self.split == "test" else "in cross-validation on the gold rows"

    @property
    def caption(self) -> str:
        return f"Scored {self.where}."

    def cells(self, name: str) -> dict[str, Cell]:
        return super().cells(name) | {"NLL's 95% interval": interval(self.estimate(name, "nll"))}

    def remarks(self) -> Iterator[tuple[str, str]]:
        yield from super().remarks()
        yield "Trust", self.results["trust"]["statement"]
        yield "Budget", self.results["plan"]["statement"]
        if first := ", ".join(str(row["row"]) for row in self.results["label_next"][:10]):
            yield "Next", f"Give gold labels to these rows of the cheap file: {first}."


RANKING = ClassifierRanking


def page(results: Results) -> Page:
    ranking, title = ClassifierRanking(results), "What the cheap labels are worth"
    figures = dict(_figures(ranking))
    return Page("commands/fuse/page.html", title, _headlines(ranking), figures, {"ranking": ranking})


def _headlines(ranking: Ranking) -> list[Headline]:
    trust, plan = ranking.results["trust"], ranking.results["plan"]
    accuracy, agreement = ranking.estimate(ranking.selected, "accuracy"), trust["agreement"]
    span = interval(agreement, percent)
    if agreement["value"] is None:
        matching = Headline("Unknown", "how often cheap labels match gold")
    elif trust["basis"] == "counted":
        matching = Headline(percent(agreement["value"]), "of cheap labels match gold", f"{span}, counted")
    else:
        matching = Headline(span, "of cheap labels match gold", "inferred")
    return [
        Headline(
            percent(ranking.value(ranking.selected, "accuracy")),
            f"of {ranking.selected}'s answers are right",
            f"95% interval {interval(accuracy, percent)}",
        ),
        matching,
        Headline(
            f"{count(plan['best']['gold'])} gold, {count(plan['best']['cheap'])} cheap",
            "labels to buy next",
            f"with {plan['budget']:,.10g} to spend, at prices of {plan['gold_cost']:g} and {plan['cheap_cost']:g}",
        ),
    ]


def _figures(ranking: Ranking) -> Iterator[tuple[str, Axes]]:
    results, split = ranking.results, ranking.split
    versus = results["methods"][_FUSED]["versus"]
    axes = row_axes([f"against {name}" for name in versus], "Change in NLL (left is better)")
    axes.axvline(0, color=BASELINE, linewidth=1, zorder=1)
    draw_estimates(axes, [by[split]["nll"] for by in versus.values()], [SELECTED] * len(versus))
    yield "gain", axes
    yield "reliability", method_plots.reliability(ranking, results["reliability"][split], [ranking.selected])

    plan = results["plan"]

    def place(mix: Results) -> tuple[float, float]:
        return mix["gold"] * plan["gold_cost"] / plan["budget"], 100 * mix["gain"]

    axes = new_axes("Share of the budget spent on gold labels", "Forecast gain in accuracy, in points")
    axes.plot(*zip(*map(place, plan["mixes"]), strict=True), marker="o", color=OTHER)
    axes.scatter(*place(plan["best"]), s=70, color=SELECTED, zorder=3)
    axes.set(xlim=(-0.03, 1.03), ylim=(0, max(115 * plan["best"]["gain"], 0.1)))
    in_percent(axes.xaxis)
    yield "budget", axes
