"""The page and ranking of `distill`."""

from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from calibrant.report.figures import (
    BASELINE,
    GUIDE,
    OTHER,
    SELECTED,
    draw_estimates,
    in_percent,
    legend,
    new_axes,
    row_axes,
)
from calibrant.report.formats import Results, count, model_name, percent
from calibrant.report.page import Headline, Page
from calibrant.report.ranking import Cell, Metric, Ranking
from calibrant.report.training import settings_of

_RECALL = "recall_at_90_precision"
_METRICS = (
    Metric("accuracy", "Accuracy", percent),
    Metric(_RECALL, "Recall at 90% precision", percent),
    Metric("macro_f1", "Macro F1"),
    Metric("nll", "NLL"),
    Metric("ece", "ECE"),
)
_COLOURS = {"student": SELECTED, "ensemble": BASELINE}


class ModelRanking(Ranking):
    """The student, the ensemble and every teacher."""

    ranked_by = None
    shown = _METRICS

    def speed(self, name: str) -> float:
        """Rows a second."""
        return self.results["rows"]["test"] / self.methods[name]["predict_seconds"]

    def cells(self, name: str) -> dict[str, Cell]:
        short = {"Accuracy": "Acc.", "Recall at 90% precision": "Recall at 90%"}
        cells = {short.get(title, title): cell for title, cell in super().cells(name).items()}
        return cells | {"Rows/s": count(self.speed(name))}

    def remarks(self) -> Iterator[tuple[str, str]]:
        return ((name, model_name(one["source"])) for name, one in self.methods.items() if one["source"])

    def row(self, name: str) -> dict[str, Any]:
        scores = {metric.key: self.value(name, metric.key) for metric in self.shown}
        return scores | {"rows_per_second": self.speed(name), "source": self.methods[name]["source"]}


RANKING = ModelRanking


def page(results: Results) -> Page:
    run, ranking = results["runs"][0], ModelRanking(results)
    speeds = {name: ranking.speed(name) for name in ranking.names()}
    recall, theirs = (percent(ranking.value(name, _RECALL)) for name in ("student", "ensemble"))
    rows = f"On {count(results['rows']['test'])} test rows."
    fastest = f"And {1 / results['relative_cost']:.1f}× the fastest teacher's."
    headlines = [
        Headline(percent(results["relative_accuracy"]), "of the ensemble's accuracy", rows),
        Headline(recall, "recall at 90% precision", f"The ensemble has {theirs}."),
        Headline(f"{speeds['student'] / speeds['ensemble']:.1f}×", "the ensemble's speed", fastest),
        Headline(count(run["parameters"]), "parameters in the student"),
    ]
    figures = {
        "accuracy": _each_model(ranking, _METRICS[0]),
        "recall": _each_model(ranking, _METRICS[1]),
        "speed": _speed(speeds),
        "learning": _learning(run),
    }
    context = {"metrics": _METRICS, "speeds": speeds, "run": run, "settings": settings_of(run)}
    return Page("commands/distill/page.html", "Distillation", headlines, figures, context)


def _each_model(ranking: Ranking, metric: Metric) -> Axes:
    names = ranking.names()
    axes = row_axes(names, f"{metric.title}, on test", least_height=2.4)
    colours = [_COLOURS.get(name, OTHER) for name in names]
    draw_estimates(axes, [ranking.estimate(name, metric.key) for name in names], colours)
    axes.set_xlim(right=min(axes.get_xlim()[1], 1.005))
    in_percent(axes.xaxis)
    return axes


def _speed(speeds: dict[str, float]) -> Axes:
    axes = row_axes(list(speeds), "Rows a second", least_height=3.0)
    colours = [_COLOURS.get(name, OTHER) for name in speeds]
    axes.barh(range(len(speeds)), list(speeds.values()), 0.6, color=colours)
    return axes


def _learning(run: Results) -> Axes:
    axes = new_axes("Step", "NLL on val", height=3.0)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    steps, losses = ([found[key] for found in run["evaluations"]] for key in ("step", "loss"))
    axes.plot(steps, losses, "o-", color=SELECTED, label="student")
    axes.plot(run["kept"]["step"], run["kept"]["loss"], "o", color=BASELINE, markersize=7, label="kept")
    if run["unlabelled_steps"] < run["steps"]:
        axes.axvline(run["unlabelled_steps"], label="labelled stage begins", **GUIDE)
    legend(axes)
    return axes
