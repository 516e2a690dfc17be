"""The page, terminal summary and table of `audit errors`."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from rich.console import Group, RenderableType
from rich.table import Table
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
from calibrant.report.formats import Results, count, interval, number, percent, printable, target
from calibrant.report.page import Headline, Page

_LEAST_SHOWN, _MOST_SHOWN = 10, 30


def page(results: Results) -> Page:
    found, naive = results["estimates"]["accuracy"], results["naive"]["accuracy"]
    headlines = [
        Headline(interval(found, percent), "accuracy over all rows", "bounds only: more labels are needed")
        if found["value"] is None
        else Headline(
            percent(found["value"]), "accuracy over all rows", f"95% interval {interval(found, percent)}"
        ),
        Headline(
            percent(naive["value"]), "on the labelled rows alone", f"95% interval {interval(naive, percent)}"
        ),
        Headline(
            count(results["overlap"]["effective_rows"]),
            "effective labels",
            f"from {count(results['labelled'])} labels on {count(results['rows'])} rows",
        ),
    ]
    figures = {"reliability": _reliability(results), "overlap": _overlap(results["overlap"])}
    if shown := _shown(results):
        figures["effects"] = _effects(results, shown)
    context = {"shown": shown, "describe": describe, "change": lambda value: _change(results, value)}
    return Page("commands/audit_errors/page.html", "Error audit", headlines, figures, context)


def table(results: Results) -> pd.DataFrame:
    return pd.json_normalize(results["features"], sep="_")


def summary(results: Results) -> RenderableType:
    scores = Table("", "Accuracy", "95% interval", "Brier", "95% interval", box=None, pad_edge=False)
    for title, key in (("All rows", "estimates"), ("Labelled rows", "naive")):
        accuracy, brier = results[key]["accuracy"], results[key]["brier"]
        cells = (
            percent(accuracy["value"]),
            interval(accuracy, percent),
            number(brier["value"]),
            interval(brier),
        )
        scores.add_row(title, *cells)
    findings = Table("Predicts failure", "Effect", "95% interval", box=None, pad_edge=False)
    for feature in (feature for feature in _shown(results) if feature["significant"]):
        span = interval(feature["effect"], lambda value: _change(results, value))
        findings.add_row(
            Text(printable(describe(feature))), _change(results, feature["effect"]["value"]), span
        )
    tables: list[RenderableType] = [scores, Text()]
    if findings.row_count:
        tables += [findings, Text()]
    remarks = [("Note", results["assumption"])] if results["labelled"] < results["rows"] else []
    return Group(*tables, terminal.closing(results, remarks))


def describe(feature: Results) -> str:
    name = feature["name"]
    return {
        "word": f"word “{name}”",
        "value": f"{feature['column']} is {f'“{name}”' if name else 'blank'}",
        "number": f"{name}, higher by one s.d.",
        "length": "text twice as long",
    }[feature["kind"]]


def _change(results: Results, effect: float) -> str:
    if results["settings"]["loss"] == "logistic":
        return f"odds ×{np.exp(min(effect, 30)):.3g}"
    return f"{100 * effect:+.1f} pts"


def _shown(results: Results) -> list[Results]:
    found = sum(feature["significant"] for feature in results["features"])
    return results["features"][: min(max(found, _LEAST_SHOWN), _MOST_SHOWN)]


def _reliability(results: Results) -> Axes:
    axes = new_axes("Confidence", "Accuracy")
    bins = [found for found in results["reliability"] if found["labelled"]]
    stated = [found["confidence"] for found in bins]
    value, low, high = (
        np.array([found["accuracy"][key] for found in bins], dtype=float) for key in ("value", "low", "high")
    )
    axes.axline((0, 0), (1, 1), **GUIDE)
    axes.plot(
        stated,
        [found["naive"]["value"] for found in bins],
        "x",
        color=BASELINE,
        label="labelled rows",
        zorder=3,
    )
    axes.vlines(stated, low, high, SELECTED, linewidth=1.2, alpha=0.6)
    axes.plot(stated, value, "o-", color=SELECTED, label="all rows")
    axes.set(xlim=(max(min(stated) - 0.1, 0), 1.02), ylim=(-0.02, 1.02))
    in_percent(axes.xaxis, axes.yaxis)
    legend(axes)
    return axes


def _overlap(overlap: Results) -> Axes:
    axes = new_axes("Chance of getting a label, up to", "Rows")
    places = np.arange(len(overlap["labelled"]))
    axes.bar(places, overlap["labelled"], color=SELECTED, label="labelled")
    axes.bar(places, overlap["unlabelled"], bottom=overlap["labelled"], color=OTHER, label="not labelled")
    axes.set_xticks(places, [target(edge) for edge in overlap["edges"][1:]])
    axes.grid(axis="x", visible=False)
    axes.use_sticky_edges = False
    axes.set_ylim(bottom=0)
    legend(axes)
    return axes


def _effects(results: Results, shown: list[Results]) -> Axes:
    squared = results["settings"]["loss"] == "squared"
    axes = row_axes(
        list(map(describe, shown)), f"Change in the {'error rate' if squared else 'log-odds of an error'}"
    )
    axes.axvline(0, **GUIDE)
    colours = [SELECTED if feature["significant"] else OTHER for feature in shown]
    draw_estimates(axes, [feature["effect"] for feature in shown], colours)
    if squared:
        in_percent(axes.xaxis)
    return axes
