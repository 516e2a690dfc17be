"""One look for every figure, and its SVG. Pages are built inside `figure_style`."""

import hashlib
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import matplotlib as mpl
import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from calibrant.report.formats import Results, shorten, target

INK, MUTED, FAINT = "#1d2733", "#66727f", "#e6eaee"
SELECTED, BASELINE, OTHER = "#0b6aa8", "#c8641b", "#8795a3"
"""The chosen method, the model as it is, and the rest."""
PALETTE = (SELECTED, "#1a9274", "#a5559b", "#d9a21b", "#56b4e9", OTHER)
GUIDE: dict = {"color": MUTED, "linewidth": 0.9, "linestyle": (0, (4, 3)), "zorder": 1}
"""The style of a reference line."""

_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#b9c2cb",
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.labelcolor": INK,
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titley": 1.0,  # spares measuring the axes to place a title
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "grid.color": FAINT,
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "svg.fonttype": "none",
    "text.color": INK,
    "text.parse_math": False,
    "xtick.color": MUTED,
    "xtick.major.size": 0,
    "ytick.color": MUTED,
    "ytick.major.size": 0,
}


@contextmanager
def figure_style() -> Iterator[None]:
    """Draw in the report's style whatever the caller's is, and leave the caller's as it was."""
    with mpl.style.context(["default", _STYLE]), warnings.catch_warnings():
        # Text stays text in the SVG, so the reader's own fonts draw it.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def new_axes(xlabel: str = "", ylabel: str = "", height: float = 3.5) -> Axes:
    """A figure of one panel. Panels sit two abreast on a desk, and alone on a phone."""
    axes = Figure(figsize=(4.8, height), layout="constrained").add_subplot()
    axes.set(xlabel=xlabel, ylabel=ylabel)
    return axes


def row_axes(names: Sequence[str], xlabel: str, least_height: float = 1.8) -> Axes:
    """A panel with a row for each name, from y = 0 at the top."""
    axes = new_axes(xlabel, height=max(least_height, 0.9 + 0.19 * len(names)))
    axes.set_yticks(range(len(names)), [shorten(name) for name in names], color=INK)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)
    axes.locator_params(axis="x", nbins=5)
    return axes


def draw_estimates(axes: Axes, estimates: Sequence[Results | None], colours: Sequence[str]) -> None:
    """A dot and its interval on each row of `row_axes`."""
    rows = [(row, found) for row, found in enumerate(estimates) if found and found["value"] is not None]
    ranged = [
        (row, found["low"], found["high"], colours[row]) for row, found in rows if found["low"] is not None
    ]
    if ranged:
        positions, lows, highs, tints = zip(*ranged, strict=True)
        axes.hlines(positions, lows, highs, tints, linewidth=1.6)
    dots = [found["value"] for _, found in rows], [row for row, _ in rows]
    axes.scatter(*dots, s=22, color=[colours[row] for row, _ in rows], zorder=3)


def in_percent(*shares: Axis) -> None:
    for axis in shares:
        axis.set_major_formatter(FuncFormatter(lambda share, _: target(share)))


def log_x(axes: Axes) -> None:
    """A logarithmic x axis with plain labels. Call it after plotting."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,), numticks=8))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def legend(axes: Axes, columns: int = 3) -> None:
    """A legend above the panel, where it hides no data."""
    axes.figure.legend(loc="outside upper center", ncols=columns, columnspacing=1.2, handlelength=1.6)


def figure_name(kind: str, subject: str) -> str:
    """A file name for one figure of a kind, safe and distinct whatever the user called `subject`."""
    slug = re.sub(r"[^a-z0-9_]+", "-", subject.lower())[:40].strip("-")
    digest = hashlib.sha256(subject.encode(errors="surrogatepass")).hexdigest()[:6]
    return f"{kind}-{slug}" if slug == subject else f"{kind}-{slug}-{digest}"


def lay_out(axes: Axes) -> Figure:
    """Fit the figure's parts together, for good. Left to Matplotlib, saving would do it twice more."""
    figure = cast(Figure, axes.figure)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        figure.set_layout_engine(None)
    return figure


def svg(axes: Axes, name: str) -> str:
    """The whole figure as an <svg> element, to stand alone or share a page with those of other names."""
    text = io.StringIO()
    figure = lay_out(axes)
    with mpl.rc_context({"svg.hashsalt": name}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    document = text.getvalue()
    return re.sub(r'<g id="[^"]*"', "<g", document[document.index("<svg") :])
