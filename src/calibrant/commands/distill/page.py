"""The page, terminal summary and table of `distill`."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from rich.console import Group, RenderableType
from rich.text import Text

from calibrant.report import terminal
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
from calibrant.report.page import TEMPLATES, Headline, Page
from calibrant.report.ranking import Metric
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


def page(results: Results) -> Page:
    run, speeds = results["runs"][0], _speeds(results)
    headlines = [
        Headline(
            percent(results["relative_accuracy"]),
            "of the ensemble's accuracy",
            f"On {count(results['rows']['test'])} test rows.",
        ),
        Headline(
            percent(_estimate(results, "student", _RECALL)["value"]),
            "recall at 90% precision",
            f"The ensemble has {percent(_estimate(results, 'ensemble', _RECALL)['value'])}.",
        ),
        Headline(
            f"{speeds['student'] / speeds['ensemble']:.1f}×",
            "the ensemble's speed",
            f"And {1 / results['relative_cost']:.1f}× the fastest teacher's.",
        ),
        Headline(count(run["parameters"]), "parameters in the student"),
    ]
    figures = {
        "accuracy": _each_model(results, _METRICS[0]),
        "recall": _each_model(results, _METRICS[1]),
        "speed": _speed(speeds),
        "learning": _learning(run),
    }
    context = {"metrics": _METRICS, "speeds": speeds, "run": run, "settings": settings_of(run)}
    return Page("commands/distill/page.html", "Distillation", headlines, figures, context)


def table(results: Results) -> pd.DataFrame:
    """A row each for the student, the ensemble and every teacher, with its scores on test."""
    speeds = _speeds(results)
    rows = {
        name: {metric.key: _estimate(results, name, metric.key)["value"] for metric in _METRICS}
        | {"rows_per_second": speeds[name], "passes": method["passes"], "source": method["source"]}
        for name, method in results["methods"].items()
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")


def summary(results: Results) -> RenderableType:
    titles = ["Acc.", "Recall at 90%", *(metric.title for metric in _METRICS[2:]), "Rows/s"]
    rows, speeds = terminal.MethodTable(results["selected"], titles), _speeds(results)
    for name in results["methods"]:
        cells = (metric.style(_estimate(results, name, metric.key)["value"]) for metric in _METRICS)
        rows.add_method(name, *cells, count(speeds[name]))
    sources = [(name, model_name(one["source"])) for name, one in results["methods"].items() if one["source"]]
    return Group(rows, Text("On test.  > the predictor", "dim"), Text(), terminal.closing(results, sources))


def notebook_html(results: Results) -> str:
    template = TEMPLATES.get_template("commands/distill/notebook.html")
    return template.render(results=results, metrics=_METRICS, speeds=_speeds(results))


def _estimate(results: Results, name: str, key: str) -> Results:
    return results["methods"][name]["metrics"]["test"][key]


def _speeds(results: Results) -> dict[str, float]:
    """Rows a second."""
    return {name: results["rows"]["test"] / m["predict_seconds"] for name, m in results["methods"].items()}


def _each_model(results: Results, metric: Metric) -> Axes:
    names = list(results["methods"])
    axes = row_axes(names, f"{metric.title}, on test", least_height=2.4)
    colours = [_COLOURS.get(name, OTHER) for name in names]
    draw_estimates(axes, [_estimate(results, name, metric.key) for name in names], colours)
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
