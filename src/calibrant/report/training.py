"""The page of `pretrain`, `finetune` and `hellaswag`."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from calibrant.report.figures import BASELINE, GUIDE, OTHER, PALETTE, SELECTED, in_percent, legend, new_axes
from calibrant.report.formats import Results, count, interval, number, percent
from calibrant.report.page import Headline, Page

_TITLES = {"pretrain": "Pre-training", "finetune": "Fine-tuning", "hellaswag": "HellaSwag"}
_SCORES = {
    "accuracy": "Accuracy on val",
    "hellaswag": "HellaSwag",
    "hellaswag_normalised": "Normalised by length",
}


def page(results: Results) -> Page:
    runs = results.get("runs", [])
    scores = {key: title for key, title in _SCORES.items() if runs and key in runs[0]["kept"]}
    figures = {"loss": _losses(results)} if runs else {}
    if scores:
        figures["accuracy"] = _scores(runs, scores)
    context = {"runs": runs, "scores": scores, "settings": settings_of(runs[0]) if runs else {}}
    return Page("training.html", _TITLES[results["command"]], list(_headlines(results)), figures, context)


def table(results: Results) -> pd.DataFrame:
    """A row for each validation of each member, or for `hellaswag` one for each way of scoring."""
    if "runs" not in results:
        scores = {key: found for key, found in results["hellaswag"].items() if key != "items"}
        return pd.DataFrame.from_dict(scores, orient="index")
    members = enumerate(results["runs"], 1)
    return pd.DataFrame(
        [{"member": number} | found for number, run in members for found in run["evaluations"]]
    )


def settings_of(run: Results) -> Results:
    """Without those that were unset or off, and with the learning rate that was used."""
    settings = run["settings"] | {"learning_rate": run["settings"]["learning_rate"] or run["learning_rate"]}
    idle = () if settings.get("lora") else ("lora_rank",)
    return {
        name: value
        for name, value in settings.items()
        if value is not None and value is not False and name not in idle
    }


def _headlines(results: Results) -> Iterator[Headline]:
    if runs := results.get("runs"):
        first, whose = runs[0], "First member. " * (len(runs) > 1)
        unigram = (
            f"A unigram model scores {number(first['unigram_loss'])}." if "unigram_loss" in first else ""
        )
        yield Headline(number(first["kept"]["loss"]), "loss on val", whose + unigram)
        if "accuracy" in first["kept"]:
            yield Headline(percent(first["kept"]["accuracy"]), "accuracy on val", whose)
        trained = first.get("trained_parameters", first["parameters"])
        whole = f"Of {count(first['parameters'])}." if trained < first["parameters"] else ""
        yield Headline(count(trained), "parameters trained", whole)
        where = f"{first['processes']} × {first['device']}, in {first['precision']}."
        yield Headline(count(first["tokens_per_second"]), "tokens a second", where)
    if found := results.get("hellaswag"):
        for key, meaning in (("accuracy", "on HellaSwag"), ("accuracy_normalised", "normalised by length")):
            detail = f"{interval(found[key], percent)}, on {count(found['items'])} items."
            yield Headline(percent(found[key]["value"]), meaning, detail)


def _step_axes(ylabel: str) -> Axes:
    axes = new_axes("Step", ylabel)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return axes


def _draw_evaluations(axes: Axes, run: Results, key: str, colour: str, label: str | None) -> None:
    scored = [scores for scores in run["evaluations"] if key in scores]
    axes.plot([s["step"] for s in scored], [s[key] for s in scored], "o-", color=colour, label=label)


def _losses(results: Results) -> Axes:
    axes = _step_axes("Loss")
    for index, run in enumerate(results["runs"]):
        train, val, kept = ("train", "val", "kept") if index == 0 else (None, None, None)
        axes.plot(run["curve"]["step"], run["curve"]["loss"], color=OTHER, linewidth=1, label=train)
        _draw_evaluations(axes, run, "loss", SELECTED, val)
        axes.plot(run["kept"]["step"], run["kept"]["loss"], "o", color=BASELINE, markersize=7, label=kept)
    if "unigram_loss" in results:
        axes.axhline(results["unigram_loss"], label="unigram model", **GUIDE)
    legend(axes, 4)
    return axes


def _scores(runs: list[Results], scores: dict[str, str]) -> Axes:
    axes = _step_axes("Accuracy")
    for (key, title), colour in zip(scores.items(), PALETTE, strict=False):
        for index, run in enumerate(runs):
            _draw_evaluations(axes, run, key, colour, None if index else title)
    if "hellaswag" in scores:
        axes.axhline(0.25, label="chance", **GUIDE)
    axes.set_ylim(top=min(axes.get_ylim()[1], 1.005))
    in_percent(axes.yaxis)
    legend(axes)
    return axes
