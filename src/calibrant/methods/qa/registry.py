"""Every score for answers. Reading this does not import torch."""

from collections.abc import Sequence

from calibrant.core.errors import InputError, unknown_name
from calibrant.methods.registry import BASELINE, Entry

_WHERE = "qa.fitting.AnswerMethod"
SCORES = {
    entry.name: entry
    for entry in (
        Entry(BASELINE, _WHERE, "logits", "The model's own probability."),
        Entry("mean-variance", _WHERE, "logits", "A head that predicts the noise in each logit."),
        Entry("mc-dropout", _WHERE, "logits", "The same answer scored again under dropout.", default=False),
        Entry("ensemble", _WHERE, "logits", "The same answer scored by other models."),
        Entry(
            "composed",
            _WHERE,
            "logits",
            "The mean-variance head over the dropout passes and any members.",
            default=False,
        ),
        Entry("combiner", _WHERE, "logits", "A logistic model of every other signal and the layer states."),
    )
}
WITH_DROPOUT, WITH_MEMBERS = {"mc-dropout", "composed"}, {"ensemble", "composed", "combiner"}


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
