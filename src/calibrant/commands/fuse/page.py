"""The page, table and summary of `fuse`."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.axes import Axes
from rich.console import Group, RenderableType
from rich.text import Text

from calibrant.report import method_plots, terminal
from calibrant.report.figures import BASELINE, OTHER, SELECTED, draw_estimates, in_percent, new_axes, row_axes
from calibrant.report.formats import Results, count, interval, percent
from calibrant.report.page import TEMPLATES, Headline, Page
from calibrant.report.ranking import Metric, Ranking

_FUSED = "multi-fidelity"
_METRICS = (
    Metric("accuracy", "Accuracy", percent),
    Metric("auroc", "AUROC"),
    Metric("nll", "NLL"),
    Metric("ece", "ECE"),
)


def _context(ranking: Ranking) -> dict[str, object]:
    where = "on test" if ranking.split == "test" else "in cross-validation on the gold rows"
    return {"ranking": ranking, "metrics": _METRICS, "where": where}


def page(results: Results) -> Page:
    ranking = Ranking(results)
    title = "What the cheap labels are worth"
    return Page(
        "commands/fuse/page.html", title, _headlines(ranking), dict(_figures(ranking)), _context(ranking)
    )


def _headlines(ranking: Ranking) -> list[Headline]:
    trust, plan = ranking.results["trust"], ranking.results["plan"]
    accuracy, agreement = ranking.estimate(ranking.selected, "accuracy"), trust["agreement"]
    known, counted = agreement["value"] is not None, trust["basis"] == "counted"
    return [
        Headline(
            percent(ranking.value(ranking.selected, "accuracy")),
            f"of {ranking.selected}'s answers are right",
            f"95% interval {interval(accuracy, percent)}",
        ),
        Headline(
            (percent(agreement["value"]) if counted else interval(agreement, percent))
            if known
            else "Unknown",
            "of cheap labels match gold" if known else "how often cheap labels match gold",
            f"{interval(agreement, percent)}, counted" if counted else "inferred" * known,
        ),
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


def table(results: Results) -> pd.DataFrame:
    """A row for each method, with its metrics on test, or in cross-validation."""
    ranking = Ranking(results)
    rows: dict[str, dict[str, float | None]] = {}
    for name, method in ranking.methods.items():
        row = rows[name] = {}
        for key in dict.fromkeys([*(metric.key for metric in _METRICS), *method["metrics"][ranking.split]]):
            estimate = method["metrics"][ranking.split][key]
            row[key] = estimate["value"]
            if key in ("auroc", "nll"):
                row |= {f"{key}_{end}": estimate[end] for end in ("low", "high")}
        row |= {key: method[key] for key in ("fit_seconds", "predict_seconds")}
    frame = pd.DataFrame.from_dict(rows, orient="index").astype(float)
    frame.insert(0, "selected", frame.index == ranking.selected)
    return frame.rename_axis("method")


def notebook_html(results: Results) -> str:
    return TEMPLATES.get_template("commands/fuse/notebook.html").render(
        results=results, **_context(Ranking(results))
    )


def summary(results: Results) -> RenderableType:
    ranking = Ranking(results)
    scores = terminal.MethodTable(
        ranking.selected, [*(metric.title for metric in _METRICS), "NLL's 95% interval"]
    )
    for name in ranking.methods:
        values = (metric.style(ranking.value(name, metric.key)) for metric in _METRICS)
        scores.add_method(name, *values, interval(ranking.estimate(name, "nll")))
    remarks = [("Trust", results["trust"]["statement"]), ("Budget", results["plan"]["statement"])]
    if first := ", ".join(str(row["row"]) for row in results["label_next"][:10]):
        remarks.append(("Next", f"Give gold labels to these rows of the cheap file: {first}."))
    key = Text(f"Scored {_context(ranking)['where']}.  > the predictor\n", "dim")
    return Group(scores, key, terminal.closing(results, remarks))
