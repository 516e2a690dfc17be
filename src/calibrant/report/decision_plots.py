"""Figures about abstention and out-of-distribution inputs."""

from matplotlib.axes import Axes

from calibrant.report.figures import GUIDE, INK, in_percent, legend, new_axes, row_axes
from calibrant.report.formats import Results, depth, shorten
from calibrant.report.method_plots import colour, label
from calibrant.report.ranking import Ranking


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


def ood_layers(found: Results) -> Axes:
    axes = row_axes([depth(layer) for layer in found["layers"]], "AUROC (right is better)", least_height=3.0)
    for score, aurocs in found["auroc"].items():
        axes.plot(aurocs, range(len(aurocs)), marker="o", label=shorten(score, 16))
    if found["default"] is not None:
        axes.axvline(found["default"], color=INK, linewidth=1, linestyle="--", label="saved detector")
    legend(axes, 4)
    return axes
