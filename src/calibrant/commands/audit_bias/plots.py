"""The figures of `audit bias`."""

from collections import defaultdict

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.patches import FancyArrowPatch

from calibrant.report.figures import (
    BASELINE,
    INK,
    OTHER,
    SELECTED,
    draw_estimates,
    in_percent,
    legend,
    new_axes,
    row_axes,
)
from calibrant.report.formats import Results

DRAWN_EDGES = 25


def effect(results: Results) -> Axes:
    axes = row_axes(["as it is", "top edges ablated", "random edges ablated"], "Bias, in points", 2.6)
    estimates = [results["bias"][key] for key in ("before", "after", "random")]
    draw_estimates(axes, estimates, [BASELINE, SELECTED, OTHER])
    axes.set_xlim(left=0)
    _in_points(axes.xaxis)
    return axes


def curve(results: Results) -> Axes:
    axes, points = new_axes("Edges ablated", "Bias, in points", 2.6), results["curve"]
    edges = [point["edges"] for point in points]
    low, value, high = ([point["bias"][key] for point in points] for key in ("low", "value", "high"))
    axes.fill_between(edges, low, high, color=SELECTED, alpha=0.15, linewidth=0)
    axes.plot(edges, value, "o-", color=SELECTED)
    axes.set_ylim(bottom=0)
    _in_points(axes.yaxis)
    return axes


def circuit(results: Results) -> Axes:
    """The strongest edges, with a row for each depth at which one of them starts or ends."""
    edges, rows = results["top_edges"][:DRAWN_EDGES], defaultdict(set)
    for edge in edges:
        for end in ("source", "destination"):
            rows[edge[f"{end}_layer"], "mlp" in edge[end]].add(_node(edge[end]))
    places: dict[str, tuple[float, float]] = {}
    for height, depth in enumerate(sorted(rows)):
        names = sorted(rows[depth], key=lambda name: (len(name), name))
        # MLPs stand to the left and heads to the right, staggered so that edges in a column do not overlap.
        centre = (-0.55 if depth[1] else 0.45) + 0.14 * (-1) ** depth[0]
        width = min(0.42, 1.1 / len(names))
        places |= {
            name: (centre + width * (i - (len(names) - 1) / 2), height) for i, name in enumerate(names)
        }
    axes = new_axes(height=max(3.0, 0.8 + 0.3 * len(rows)))
    for edge in reversed(edges):
        arrow = FancyArrowPatch(
            places[_node(edge["source"])],
            places[_node(edge["destination"])],
            arrowstyle="-",
            connectionstyle="arc3,rad=0.12",
            linewidth=0.6 + 4 * abs(edge["score"] / edges[0]["score"]),
            linestyle="-" if edge["ablated"] else (0, (2, 1)),
            color=SELECTED if edge["ablated"] else BASELINE,
            alpha=0.75,
        )
        axes.add_patch(arrow)
    box = {"boxstyle": "round,pad=0.25", "facecolor": "white", "edgecolor": OTHER, "linewidth": 0.7}
    for name, (x, y) in places.items():
        axes.text(x, y, name, ha="center", va="center", fontsize=7, color=INK, bbox=box)
    axes.plot([], [], color=SELECTED, label="carries the bias")
    axes.plot([], [], color=BASELINE, linestyle=(0, (2, 1)), label="works against it")
    axes.set(xlim=(-1.05, 1.25), ylim=(-0.6, max(len(rows), 1) - 0.4))
    axes.set_axis_off()
    legend(axes)
    return axes


def layers(results: Results) -> Axes:
    found = results["layers"]
    axes = row_axes([layer["layer"] for layer in found], "Share of the edges' ends", 3.0)
    axes.barh(range(len(found)), [layer["share"] for layer in found], color=SELECTED, label="top edges")
    shares = [layer["share_of_all"] for layer in found]
    axes.plot(shares, range(len(found)), "|", color=INK, ms=9, label="all edges")
    axes.set_ylabel("Layer")
    in_percent(axes.xaxis)
    legend(axes)
    return axes


def _in_points(axis: Axis) -> None:
    axis.set_major_formatter(lambda value, _: f"{100 * value:g}")


def _node(end: str) -> str:
    return end.removesuffix(".q").removesuffix(".k").removesuffix(".v")
