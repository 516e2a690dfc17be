"""The page, terminal summary and table of `audit tempering`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from calibrant.report import terminal
from calibrant.report.figures import BASELINE, GUIDE, INK, PALETTE, in_percent, legend, log_x, new_axes
from calibrant.report.formats import Results, count, number, percent
from calibrant.report.page import Headline, Page

_TITLES = {"error": "Error", "nll": "NLL", "ece": "ECE"}
_CONTROLS = {"map": ("model as it is", BASELINE), "temperature": ("temperature scaling", INK)}
_BOUNDS = {"kl": "PAC-Bayes-kl", "catoni": "Catoni", "alquier": "Alquier"}


def page(results: Results) -> Page:
    certificate = results["certificate"]
    headlines = [
        Headline(
            percent(certificate["error_bound"]),
            "certified Gibbs error",
            f"PAC-Bayes-kl on {count(certificate['n'])} rows, with KL {certificate['kl']:.3g}",
        ),
        Headline(percent(certificate["holdout_bound"]), "plain holdout bound", "for the model as it is"),
        Headline(
            number(min(best["nll_joint"]["nll"] for best in results["best"].values())),
            "lowest val NLL in the sweep",
            f"temperature scaling gives {number(results['controls']['temperature']['nll'])}",
        ),
    ]
    figures = {metric: _path(results, metric) for metric in _TITLES}
    figures |= {"trade-off": _trade_off(results), "priors": _priors(results)}
    context = {"bounds": _BOUNDS, "titles": _TITLES}
    return Page("commands/audit_tempering/page.html", "Tempering audit", headlines, figures, context)


def table(results: Results) -> pd.DataFrame:
    return pd.json_normalize(results["sweep"], sep="_")


def summary(results: Results) -> RenderableType:
    rows = Table("Lowest val NLL", "λ", "Prior var.", *_TITLES.values(), box=None, pad_edge=False)
    lowest = {structure: best["nll_joint"] for structure, best in results["best"].items()}
    for name, found in (lowest | results["controls"]).items():
        setting = [f"{found[key]:.3g}" if key in found else "" for key in ("tempering", "prior_variance")]
        rows.add_row(name, *setting, percent(found["error"]), number(found["nll"]), number(found["ece"]))
    certificate = results["certificate"]
    bounds = ", ".join(f"{title} {percent(certificate['bounds'][key])}" for key, title in _BOUNDS.items())
    remark = f"Gibbs error: {bounds} (n = {count(certificate['n'])}, KL = {certificate['kl']:.3g})."
    return Group(rows, Text(), terminal.closing(results, [("Bounds", remark)]))


def _line(axes: Axes, results: Results, path: tuple[str, float], x: str, y: str, **style: Any) -> None:
    """The points of the sweep that have the structure and the prior variance in `path`."""
    points = [p for p in results["sweep"] if (p["structure"], p["prior_variance"]) == path]
    axes.plot([point[x] for point in points], [point[y] for point in points], "o-", **style)


def _along_tempering(axes: Axes, results: Results, metric: str) -> Axes:
    """Add the controls, and crop the hot end, where every score is far worse."""
    for name, (title, colour) in _CONTROLS.items():
        axes.axhline(results["controls"][name][metric], label=title, **GUIDE).set_color(colour)
    log_x(axes)
    axes.set_ylim(_limits(axes, results, metric))
    legend(axes)
    return axes


def _limits(axes: Axes, results: Results, metric: str) -> tuple[float, float] | None:
    """A range that shows the controls and the best point of every path, and little that is far worse."""
    paths = [np.asarray(line.get_ydata()) for line in axes.lines]
    usual = max(control[metric] for control in results["controls"].values()) * (3 if metric == "ece" else 1.5)
    low, worst = min(map(min, paths)), max(map(max, paths))
    high = min(worst, max(usual, 1.1 * max(map(min, paths))))
    return (low - 0.06 * (high - low), high + 0.06 * (high - low)) if high > low else None


def _path(results: Results, metric: str) -> Axes:
    axes = new_axes("λ (larger is colder)", f"{_TITLES[metric]} on val")
    variance = results["evidence_prior_variance"]
    for structure in results["best"]:
        _line(axes, results, (structure, variance), "tempering", metric, label=structure)
    if metric == "error":
        in_percent(axes.yaxis)
    return _along_tempering(axes, results, metric)


def _priors(results: Results) -> Axes:
    axes = new_axes("λ (larger is colder)", "NLL on val")
    variances = sorted({point["prior_variance"] for point in results["sweep"]})
    for variance, colour in zip(variances, PALETTE, strict=False):
        label = f"σ² {variance:.2g}"
        _line(axes, results, ("kronecker", variance), "tempering", "nll", color=colour, label=label)
    return _along_tempering(axes, results, "nll")


def _trade_off(results: Results) -> Axes:
    axes, variance = new_axes("Error on val", "ECE on val"), results["evidence_prior_variance"]
    for structure in results["best"]:
        _line(axes, results, (structure, variance), "error", "ece", label=structure)
    for name, (title, colour) in _CONTROLS.items():
        control = results["controls"][name]
        axes.plot(control["error"], control["ece"], "D", color=colour, markersize=6, label=title)
    axes.locator_params(axis="x", nbins=6)
    in_percent(axes.xaxis)
    legend(axes)
    return axes
