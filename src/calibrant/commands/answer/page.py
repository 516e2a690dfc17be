"""The page, table and summary of `answer`. Scores are ranked by AURC."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.axes import Axes
from rich.console import Group, RenderableType
from rich.text import Text

from calibrant.report import decision_plots, method_plots, terminal
from calibrant.report.figures import BASELINE, draw_estimates, in_percent, row_axes
from calibrant.report.formats import MISSING, Results, interval, number, percent, target
from calibrant.report.page import TEMPLATES, Headline, Page
from calibrant.report.ranking import Ranking


def change(share: float | None) -> str:
    return MISSING if share is None else f"{share:+.1%}"


def ranked(ranking: Ranking) -> list[str]:
    """Lowest test AURC first."""
    return sorted(ranking.fitted, key=lambda name: ranking.value(name, "aurc") or 0)


def page(results: Results) -> Page:
    ranking = Ranking(results)
    context = {"ranking": ranking, "names": ranked(ranking), "change": change}
    return Page(
        "commands/answer/page.html",
        "When to trust this model's answers",
        _headlines(ranking),
        dict(_figures(ranking)),
        context,
    )


def _headlines(ranking: Ranking) -> list[Headline]:
    results, chosen = ranking.results, ranking.selected
    accuracy = results["splits"]["test"]["accuracy"]

    def before(key: str) -> float | None:
        return ranking.value("map", key)

    def detail(text: str) -> str:
        return (
            "By the model's own probability" if chosen == "map" else f"{text} by the model's own probability"
        )

    found = [
        Headline(
            percent(accuracy["value"]),
            "of all answers are right",
            f"95% interval {interval(accuracy, percent)}",
        ),
        Headline(
            number(ranking.value(chosen, "aurc")), "AURC: lower is better", detail(number(before("aurc")))
        ),
    ]
    if rule := results.get("abstention"):
        outcome = f"{percent(rule['accuracy'])} of them right" if rule["certified"] else "Not certified"
        meaning = f"answered under the {target(rule['target'])} rule"
        return [*found, Headline(percent(rule["answered"]), meaning, outcome)]
    share, meaning = (
        ranking.value(chosen, "coverage_at_90"),
        "could be answered at 90% accuracy, in hindsight",
    )
    return [*found, Headline(percent(share), meaning, detail(percent(before("coverage_at_90"))))]


def _figures(ranking: Ranking) -> Iterator[tuple[str, Axes]]:
    results = ranking.results
    curves = {name: results["risk_coverage"][name] for name in ranking.pair}
    risk = decision_plots.risk_coverage(Ranking({**results, "risk_coverage": curves}))
    risk.set_xlabel("Questions answered, most confident first")
    yield "risk-coverage", risk
    as_classifier = Ranking({**results, "task": "multiclass"})  # whose diagram is also of being right
    yield "reliability", method_plots.reliability(as_classifier, results["reliability"]["test"], ranking.pair)
    if names := [name for name in ranked(ranking) if name != "map"]:
        for split in ("val", "test"):
            axes = row_axes(names, "Change in AURC from map (left is better)")
            axes.axvline(0, color=BASELINE, linewidth=1, zorder=1)
            estimates = [ranking.estimate(name, "aurc_change", split) for name in names]
            draw_estimates(axes, estimates, [method_plots.colour(ranking, name) for name in names])
            in_percent(axes.xaxis)
            yield f"ranking-{split}", axes


def table(results: Results) -> pd.DataFrame:
    """A row for each score, with its metrics on test."""
    ranking, rows = Ranking(results), {}
    for name in ranked(ranking):
        method = ranking.methods[name]
        row = rows[name] = {"val_aurc": ranking.value(name, "aurc", "val")}
        for key, estimate in method["metrics"]["test"].items():
            row[key] = estimate["value"]
            if key.startswith("aurc"):
                row |= {f"{key}_{end}": estimate[end] for end in ("low", "high")}
        row |= {key: method[key] for key in ("fit_seconds", "predict_seconds", "passes")}
    frame = pd.DataFrame.from_dict(rows, orient="index").astype(float).astype({"passes": "Int64"})
    frame.insert(0, "selected", frame.index == ranking.selected)
    return frame.rename_axis("method")


def notebook_html(results: Results) -> str:
    ranking = Ranking(results)
    template = TEMPLATES.get_template("commands/answer/notebook.html")
    return template.render(results=results, ranking=ranking, names=ranked(ranking), change=change)


def summary(results: Results) -> RenderableType:
    ranking = Ranking(results)
    titles = "AURC", "95% interval", terminal.VERSUS, "At 90%", "ECE", "Passes"
    scores = terminal.MethodTable(ranking.selected, titles)
    for name in ranked(ranking):
        gain = None if name == "map" else ranking.estimate(name, "aurc_change")
        scores.add_method(
            name,
            number(ranking.value(name, "aurc")),
            interval(ranking.estimate(name, "aurc")).replace(" to ", ", "),
            terminal.marked(change(gain["value"]) if gain else MISSING, gain),
            percent(ranking.value(name, "coverage_at_90")),
            number(ranking.value(name, "ece")),
            str(ranking.methods[name]["passes"]),
        )
    key = (
        "On test; lower AURC is better.  > selected on val  * more than noise\n"
        "At 90%: the share of questions that could be answered at 90% accuracy.\n"
    )
    remarks = []
    if rule := results.get("abstention"):
        answered, right = percent(rule["answered"]), percent(rule["accuracy"])
        outcome = f" On test it answered {answered} of the questions, {right} of them correctly."
        remarks.append(("Abstain", rule["statement"] + outcome * (rule["accuracy"] is not None)))
    return Group(scores, Text(key, "dim"), terminal.closing(results, remarks))
