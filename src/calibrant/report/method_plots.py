"""Figures that compare methods."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from calibrant.report.figures import (
    BASELINE,
    GUIDE,
    MUTED,
    OTHER,
    SELECTED,
    draw_estimates,
    in_percent,
    lay_out,
    legend,
    log_x,
    new_axes,
    row_axes,
)
from calibrant.report.formats import Results, depth, shorten
from calibrant.report.ranking import Ranking

_FASTEST = 0.001  # seconds; a logarithmic axis has no 0
_LEAST_CASES = 20
_CROWDED = 12  # pixels
_RELIABILITY_AXES = {
    "binary": ("Stated probability of the positive label", "How often it is the true one"),
    "multilabel": ("Stated probability of a label", "How often the label is true"),
    "regression": ("Interval's stated coverage", "True values inside it"),
}


def colour(ranking: Ranking, name: str) -> str:
    return BASELINE if name == "map" else SELECTED if name == ranking.selected else OTHER


def label(name: str) -> str:
    """A legend's entry. It never starts with the name, as Matplotlib hides entries that start with _."""
    return "model as it is (map)" if name == "map" else f"with {shorten(name, 20)}"


def differences(ranking: Ranking, split: str) -> Axes:
    names = [name for name in ranking.names() if name != "map"]
    axes = row_axes(names, "NLL minus that of map (left is better)")
    axes.axvline(0, color=BASELINE, linewidth=1, zorder=1)
    estimates = [ranking.difference(name, "nll", split) for name in names]
    draw_estimates(axes, estimates, [colour(ranking, name) for name in names])
    return axes


def shift(ranking: Ranking, split: str) -> Axes:
    names = ranking.names(split)
    axes = row_axes(names, "NLL (left is better)")
    estimates = [ranking.estimate(name, "nll", split) for name in names]
    draw_estimates(axes, estimates, [colour(ranking, name) for name in names])
    if not ranking.about(split).get("labels"):  # NLLs over different labels do not compare
        at_home = np.array([ranking.value(name, "nll") for name in names], dtype=float)
        axes.scatter(at_home, range(len(names)), s=18, facecolor="white", edgecolor=MUTED, label="on test")
    if (guess := ranking.about(split).get("base_rate_nll")) is not None:
        axes.axvline(guess, **GUIDE, label="guessing base rates")
    if axes.get_legend_handles_labels()[0]:
        legend(axes)
    return axes


def reliability(ranking: Ranking, curves: Results, names: Sequence[str]) -> Axes:
    """Dots grow with their share of the data, and the line joins those with enough cases."""
    task = ranking.results["task"]
    axes = new_axes(*_RELIABILITY_AXES.get(task, ("Stated confidence", "How often it is right")))
    axes.plot([0, 1], [0, 1], **GUIDE)
    for name in names:
        tint = colour(ranking, name)
        stated, observed, rows = (np.array(curves[name][key]) for key in ("predicted", "observed", "count"))
        if task != "regression":
            stated, observed, rows = join_sparse_bins(stated, observed, rows)
            axes.vlines(stated, *_wilson(observed, rows), tint, linewidth=1, alpha=0.45)
        solid = rows >= _LEAST_CASES
        axes.plot(stated[solid], observed[solid], color=tint, label=label(name))
        axes.scatter(stated, observed, 6 + 90 * np.sqrt(rows / rows.sum()), color=tint, linewidth=0, zorder=3)
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    in_percent(axes.xaxis, axes.yaxis)
    if len(names) > 1:
        legend(axes)
    return axes


def join_sparse_bins(stated: np.ndarray, observed: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """Join runs of bins with too few cases to show more than noise. A bin with enough stays as it is."""
    starts, held = [], _LEAST_CASES
    for index, cases in enumerate(rows):
        if max(held, cases) >= _LEAST_CASES:
            starts.append(index)
            held = 0
        held += cases
    joined = np.add.reduceat(rows, starts)
    return *(np.add.reduceat(rows * mean, starts) / joined for mean in (stated, observed)), joined


def _wilson(share: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Wilson's 95% interval for a binomial share."""
    extra = 1.96**2 / rows
    centre, half = share + extra / 2, np.sqrt(extra * share * (1 - share) + extra**2 / 4)
    return (centre - half) / (1 + extra), (centre + half) / (1 + extra)


def cost(ranking: Ranking, key: str, xlabel: str) -> Axes:
    """NLL against the seconds in `key`."""
    names = sorted(ranking.names(), key=lambda name: name not in ranking.pair)
    points = {
        name: (max(ranking.fitted[name].get(key) or 0, _FASTEST), ranking.value(name, "nll") or 0)
        for name in names
    }
    axes = new_axes(xlabel, f"NLL on {ranking.split}")
    seconds, nlls = np.array(list(points.values()))[::-1].T
    axes.scatter(seconds, nlls, 28, [colour(ranking, name) for name in reversed(names)], zorder=3)
    axes.margins(y=0.1)
    axes.set_xlim(seconds.min() / 2, seconds.max() * 2)
    log_x(axes)
    _name_points(axes, points, {name: colour(ranking, name) for name in ranking.pair})
    return axes


def _name_points(axes: Axes, points: dict[str, tuple[float, float]], colours: dict[str, str]) -> None:
    """Name each point, or crowd of points, on a free side. Only those in `colours` are named regardless."""
    lay_out(axes)
    places = axes.transData.transform(list(points.values()))
    taken = [Bbox.from_bounds(x - 3, y - 3, 6, 6) for x, y in places]
    sides = [
        (5, 0, "left", "center"),
        (-5, 0, "right", "center"),
        (0, 5, "center", "bottom"),
        (0, -5, "center", "top"),
    ]
    unnamed = np.array([name not in colours for name in points])
    for index, (name, point) in enumerate(points.items()):
        words = shorten(name, 20)
        if name not in colours:
            if not unnamed[index]:
                continue
            crowd = unnamed & (np.hypot(*(places - places[index]).T) < _CROWDED)
            unnamed &= ~crowd
            words += f" and {crowd.sum() - 1} more" if crowd.sum() > 1 else ""
        text = axes.annotate(
            words, point, (0, 0), textcoords="offset points", color=colours.get(name, MUTED), fontsize=8
        )
        for dx, dy, across, up in sides:
            text.set(position=(dx, dy), horizontalalignment=across, verticalalignment=up)
            room = text.get_window_extent()
            if not room.count_overlaps(taken) and axes.bbox.x0 <= room.x0 and room.x1 <= axes.bbox.x1:
                taken.append(room)
                break
        else:
            text.set_visible(name in colours)


def stack_weights(members: Sequence[Results]) -> Axes:
    layers = list(dict.fromkeys(member["layer"] for member in members))
    weights: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(layers)))
    for member in members:
        weights[member["kind"]][layers.index(member["layer"])] += member["weight"]
    axes = row_axes([depth(layer) for layer in layers], "Weight in the stack")
    right, left = np.zeros(len(layers)), np.zeros(len(layers))
    for kind, weight in weights.items():
        axes.barh(range(len(layers)), weight, 0.7, np.where(weight < 0, left, right), label=shorten(kind, 16))
        right, left = right + weight.clip(min=0), left + weight.clip(max=0)
    axes.set_xlim(1.05 * left.min(), 1.05 * right.max() or 1)
    legend(axes, 4 if len(weights) == 4 else 3)
    return axes
