"""Figures of TFB's diagnostics."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from calibrant.report.figures import (
    GUIDE,
    PALETTE,
    SELECTED,
    figure_name,
    in_percent,
    legend,
    log_x,
    new_axes,
)
from calibrant.report.formats import Results, shorten

_SETTINGS = {"draws": "Draws", "tolerance": "Tolerance", "anchor_rows": "Anchor rows"}


def figures(name: str, found: Results) -> Iterator[tuple[str, Axes]]:
    if found.get("tried"):
        score = "Drop in accuracy" if found["search"] == "accuracy" else "Relative change in NLL"
        yield figure_name("search", name), search(found, "change", "tolerance", score)
        if "flip_ratio" in found["tried"][0]:
            yield figure_name("flips", name), search(found, "flip_ratio", "max_flips", "Flip ratio")
    if found.get("snr"):
        yield figure_name("snr", name), signal_to_noise(found["snr"])
    for setting, points in found.get("curves", {}).items():
        yield figure_name(f"{setting}-nll", name), curve_nll(setting, points)
        if "ece" in points[0]:
            yield figure_name(f"{setting}-shares", name), curve_shares(setting, points)


def search(found: Results, key: str, limit: str, ylabel: str) -> Axes:
    """What each σ did to the anchors, and the setting that limits it."""
    axes = new_axes("σ", ylabel, 2.8)
    axes.plot(*([point[part] for point in found["tried"]] for part in ("sigma", key)), marker="o")
    if found[limit] is not None:
        axes.axhline(found[limit], **GUIDE, label=limit)
    axes.axvline(found["sigma"], color=SELECTED, linewidth=0.9, label="chosen")
    if key == "flip_ratio" or found["search"] == "accuracy":
        in_percent(axes.yaxis)
    axes.locator_params(axis="x", nbins=5)
    legend(axes)
    return axes


def signal_to_noise(ratios: Results) -> Axes:
    """A line for each kind of layer, over the blocks that have one."""
    kinds: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for layer, ratio in ratios.items():
        numbered = re.match(r"(.*?)\b(\d+)\b\.?(.*)", layer)
        stack, block, kind = numbered.groups() if numbered else ("", "0", layer)
        side = "decoder" if "decoder" in stack else ""
        kind = re.sub(r"^layer\.\d+\.", "", kind) or "layer"  # T5 numbers a block's parts too
        kinds[f"{side} {kind}".strip()].append((int(block), ratio))
    axes = new_axes("Block", "Signal-to-noise ratio", 2.8 + 0.1 * len(kinds))
    for index, (kind, points) in enumerate(kinds.items()):
        marker = "os^D"[index // len(PALETTE) % 4]
        axes.plot(*zip(*points, strict=True), marker=marker, label=f" {shorten(kind, 28)}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_ylim(bottom=0)
    legend(axes, 2)
    return axes


def _curve_axes(setting: str, values: Sequence[float], ylabel: str) -> Axes:
    axes = new_axes(_SETTINGS[setting], ylabel, 2.8)
    axes.set_xlim(values[0] / 1.3, values[-1] * 1.3)
    log_x(axes)
    axes.set_xticks(values, [f"{value:.3g}" for value in values])
    return axes


def curve_nll(setting: str, points: Sequence[Results]) -> Axes:
    values = [point["value"] for point in points]
    axes = _curve_axes(setting, values, "NLL on val")
    axes.plot(values, [point["nll"]["value"] for point in points], marker="o")
    low, high = ([point["nll"][end] or point["nll"]["value"] for point in points] for end in ("low", "high"))
    axes.fill_between(values, low, high, alpha=0.12, linewidth=0)
    return axes


def curve_shares(setting: str, points: Sequence[Results]) -> Axes:
    values = [point["value"] for point in points]
    axes = _curve_axes(setting, values, "On val")
    axes.plot(values, [point["ece"]["value"] for point in points], marker="o", label="ECE")
    axes.plot(values, [1 - point["accuracy"]["value"] for point in points], marker="o", label="errors")
    axes.plot(values, [point["flip_ratio"] for point in points], marker="o", label="flip ratio")
    axes.set_ylim(bottom=0)
    in_percent(axes.yaxis)
    legend(axes)
    return axes
