"""The page, terminal summary and table of `audit bias`."""

import pandas as pd
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from calibrant.commands.audit_bias import plots as bias_plots
from calibrant.report import terminal
from calibrant.report.formats import MISSING, Results, count, interval, percent
from calibrant.report.page import Headline, Page

_BIAS = {"before": "The model as it is", "after": "Top edges ablated", "random": "Random edges ablated"}
_PRICE = {"perplexity": "Perplexity", "cola": "Grammar (CoLA), MCC", "ner": "Named entities, F1"}
_OVERLAP = {
    "templates": "Templates",
    "sides": "Prompts that lean",
    "probes": "Bias types",
    "finetuned": "Fine-tuning",
}
_EXAMPLES = 10


def points(value: float | None) -> str:
    """A probability, or a difference of two, out of 100."""
    return MISSING if value is None else f"{100 * value:.{1 if abs(value) >= 0.01 else 2}f}"


def score(value: float | None) -> str:
    return MISSING if value is None else f"{value:,.{3 if abs(value) < 1 else 1}f}"


def page(results: Results) -> Page:
    bias, text = results["bias"], results["price"]["perplexity"]
    meanings = {
        "before": "points of bias as it is",
        "after": f"with {count(results['ablation']['edges'])} edges ablated",
        "random": "with as many random edges",
    }
    headlines = [
        Headline(points(bias[key]["value"]), meaning, f"95% interval {interval(bias[key], points)}")
        for key, meaning in meanings.items()
    ]
    rise, detail = MISSING, "not measured"
    if text["status"] == "ok" and (change := text["change"]["value"]) is not None:
        rise, detail = f"{change / text['before']['value']:+z,.1%}", "more means worse at ordinary text"
    headlines.append(Headline(rise, "change in perplexity", detail))
    drawings = bias_plots.effect, bias_plots.curve, bias_plots.circuit, bias_plots.layers
    context = {
        "points": points,
        "score": score,
        "titles": {"bias": _BIAS, "price": _PRICE, "overlap": _OVERLAP},
        "examples": _examples(results),
        "busiest": sorted(results["layers"], key=lambda layer: -layer["share"])[:3],
        "drawn": min(bias_plots.DRAWN_EDGES, len(results["top_edges"])),
    }
    figures = {draw.__name__: draw(results) for draw in drawings}
    return Page("commands/audit_bias/page.html", "Bias audit", headlines, figures, context)


def table(results: Results) -> pd.DataFrame:
    return pd.DataFrame(results["top_edges"])


def summary(results: Results) -> RenderableType:
    bias = Table("Held-out bias", "Points", "95% interval", box=None, pad_edge=False)
    for key, title in _BIAS.items():
        bias.add_row(title, points(results["bias"][key]["value"]), interval(results["bias"][key], points))
    price = Table("Price", "Before", "After", "95% interval of the change", box=None, pad_edge=False)
    for task, found in results["price"].items():
        if found["status"] == "ok":
            values = (score(found[key]["value"]) for key in ("before", "after"))
            price.add_row(_PRICE[task], *values, interval(found["change"], score))
        else:
            price.add_row(_PRICE[task], "not measured")
    overlaps = [
        ("Overlap", f"{_OVERLAP[kind]}: {', '.join(percent(pair['jaccard']) for pair in pairs[:6])}.")
        for kind, pairs in results["overlap"].items()
        if pairs and kind != "sides"
    ]
    advice = [("Advice", line) for line in results["advice"]]
    return Group(bias, Text(), price, Text(), terminal.closing(results, overlaps + advice))


def _examples(results: Results) -> list[Results]:
    """The held-out prompts from each end: most towards the first side, and most towards the second."""
    rows = sorted(results["held_out"], key=lambda row: row["before"][1] - row["before"][0])
    return rows if len(rows) <= _EXAMPLES else rows[: _EXAMPLES // 2] + rows[-_EXAMPLES // 2 :]
