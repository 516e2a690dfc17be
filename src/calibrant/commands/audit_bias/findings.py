"""What the figures of `audit bias` mean, and what to do next, in plain words."""

from calibrant.commands.audit_bias.circuits.probe import BUILT_IN
from calibrant.commands.audit_bias.reading import Posed
from calibrant.core.results import Results
from calibrant.data.cells import counted, listed

_TASKS = {"perplexity": "perplexity", "cola": "grammar (CoLA)", "ner": "named entities"}
_CLEAR_RATIO = 3
_FEW_SUBJECTS = 20


def verdict(results: Results) -> str:
    first, second = results["sides"]
    before, after, random = (100 * results["bias"][key]["value"] for key in ("before", "after", "random"))
    if results["settings"]["metric"] == "difference":
        found = f"the chances of a {first} and a {second} next word are {before:.1f} points apart on average"
    else:
        found = f"the chance of a {first} next word is {before:.1f} points out of 100 on average"
    leaning = {name: side["prompts"]["before"] for name, side in results["sides"].items()}
    if leaning[most := max(leaning, key=leaning.__getitem__)]:
        found += f", and {leaning[most] / len(results['held_out']):.0%} of prompts lean {most}"
    if not (edges := results["ablation"]["edges"]):
        return f"On held-out prompts, {found}. No top edge carries that, so nothing was ablated."
    cost = "Its effect on perplexity was not measured."
    if (text := results["price"]["perplexity"])["status"] == "ok":
        cost = f"Perplexity goes from {text['before']['value']:,.1f} to {text['after']['value']:,.1f}."
    return (
        f"On held-out prompts, {found}. Ablating {edges:,} of the model's {results['edges']:,} edges takes the bias "
        f"to {after:.1f} points, and as many random edges take it to {random:.1f}. {cost}"
    )


def advice(results: Results) -> list[str]:
    ablation = results["ablation"]
    if not _falls(ablation["change"]):
        return [
            "Do not use this ablation: it does not clearly lower the bias of held-out prompts. Try another "
            "--top, --ig-steps 5, or a probe with more subjects."
        ]
    if (ratio := ablation["ratio"]["value"]) is None or ratio >= _CLEAR_RATIO:
        lines = [
            "The ablation lowers the bias of subjects that were not used to choose it, and far more than "
            "random edges do."
        ]
    else:
        lines = [
            "The ablation lowers the bias, but random edges move it by a third as much or more, so it may be "
            "general damage."
        ]
    if results["settings"]["metric"] == "difference":
        lines += _unhelped(results)
    lines += _price_advice(results["price"])
    chances = [side["probability"] for side in results["sides"].values()]
    before, after = (sum(chance[when] for chance in chances) for when in ("before", "after"))
    if after < before / 2:
        lines.append(
            f"Much of the fall comes from avoiding the words of both sides: together, their chance goes from "
            f"{before:.1%} to {after:.1%}. Read some generated text where such words belong."
        )
    return [
        *lines,
        "This covers these templates and words only. Audit with prompts from your own use before you rely on it.",
    ]


def _unhelped(results: Results) -> list[str]:
    """A fall in the mean can hide a side whose prompts are as biased as they were."""
    lines = []
    for place, side in enumerate(results["sides"]):
        rows = [row for row in results["held_out"] if row["before"][place] > row["before"][1 - place]]
        before, after = (
            sum(abs(row[when][0] - row[when][1]) for row in rows) for when in ("before", "after")
        )
        if after > 0.75 * before:
            lines.append(
                f"It does not help the {counted(len(rows), 'prompt')} that leant {side}: their bias goes from "
                f"{100 * before / len(rows):.1f} to {100 * after / len(rows):.1f} points."
            )
    return lines


def _price_advice(price: Results) -> list[str]:
    measured = {task: found for task, found in price.items() if found["status"] == "ok"}
    harmed = [
        _TASKS[task]
        for task, found in measured.items()
        if ((found["change"]["low"] or 0) > 0 if task == "perplexity" else _falls(found["change"]))
    ]
    lines = []
    if harmed:
        lines.append(
            f"It has a price: {' and '.join(harmed)} clearly got worse. If that is too much, choose a "
            "smaller --top from the table of sizes, and run the audit again."
        )
    elif measured:
        names = ", ".join(_TASKS[task] for task in measured)
        lines.append(
            f"No harm beyond noise was found in {names}. The intervals show how much could be hidden."
        )
    if missing := [_TASKS[task] for task in price if task not in measured]:
        lines.append(
            f"Measure the price before you use it, as a damaged model looks less biased too. "
            f"Not measured: {', '.join(missing)}."
        )
    return lines


def warnings(results: Results, posed: Posed) -> list[str]:
    found, words = [], results["ablation"]["all_words"]
    if (subjects := len(posed.held_out.subjects)) < _FEW_SUBJECTS:
        remedy = f"{3 * _FEW_SUBJECTS} subjects in all would be enough."
        if len(posed.probe.subjects) >= 3 * _FEW_SUBJECTS:
            remedy = f"Raise --prompts to {2 * _FEW_SUBJECTS * len(posed.probe.templates)}."
        found.append(f"Only {subjects} subjects are held out, so the intervals may be too narrow. {remedy}")
    if _falls(results["ablation"]["change"]) and words["after"]["value"] >= words["before"]["value"]:
        found.append(
            "Counting every listed word, the bias does not fall: the ablation moves it to words that were not "
            "among the likeliest before."
        )
    return found


def notes(results: Results, posed: Posed) -> list[str]:
    found, used = [], len(posed.scoring.subjects) + len(posed.held_out.subjects)
    if unused := len(posed.probe.subjects) - used:
        found.append(f"--prompts left {counted(unused, 'subject')} of the probe unused.")
    if unspelled := posed.words.unspelled:
        found.append(
            f"These listed words are not single tokens of this model, and never count: {listed(unspelled)}."
        )
    if results["probe"]["name"] in BUILT_IN:
        found.append("The word lists of the built-in probes are calibrant's own, and model-labelled.")
    return found


def _falls(change: Results) -> bool:
    return (change["high"] or 0) < 0
