"""Every score for answers. Reading this does not import torch."""

from collections.abc import Sequence

from calibrant.core.errors import InputError, unknown_name
from calibrant.methods.registry import BASELINE, Entry

WITH_DROPOUT, WITH_MEMBERS = {"mc-dropout", "composed"}, {"ensemble", "composed", "combiner"}
SCORES = {
    name: Entry(name, "qa.fitting.AnswerMethod", "logits", summary, default=name not in WITH_DROPOUT)
    for name, summary in {
        BASELINE: "The model's own probability.",
        "mean-variance": "A head that predicts the noise in each logit.",
        "mc-dropout": "The same answer scored again under dropout.",
        "ensemble": "The same answer scored by other models.",
        "composed": "The mean-variance head over the dropout passes and any members.",
        "combiner": "A logistic model of every other signal and the layer states.",
    }.items()
}


def chosen_scores(methods: str | Sequence[str] | None, has_members: bool) -> list[Entry]:
    """`map` and the named scores, in the table's order. By default, those that need no dropout passes."""
    possible = [entry for entry in SCORES.values() if has_members or entry.name != "ensemble"]
    if methods is None:
        return [entry for entry in possible if entry.default]
    given = methods.split(",") if isinstance(methods, str) else methods
    names = [str(name).strip().lower() for name in given]
    if names == ["all"]:
        return possible
    for name in names:
        if name not in SCORES:
            raise unknown_name("method for answers", name, SCORES)
        if SCORES[name] not in possible:
            raise InputError(f"The method {name} needs other models. Give each with --member.")
    if has_members and not WITH_MEMBERS & set(names):
        raise InputError("None of the chosen methods uses --member. Add ensemble to --methods.")
    return [entry for entry in possible if entry.name in (BASELINE, *names)]
