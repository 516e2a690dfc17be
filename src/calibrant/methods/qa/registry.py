"""Every score for answers, with what it needs. Reading this does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from calibrant.core.errors import InputError, unknown_name


@dataclass(frozen=True)
class ScoreEntry:
    name: str
    summary: str
    dropout: bool = False
    members: bool = False


SCORES = {
    entry.name: entry
    for entry in (
        ScoreEntry("map", "The model's own probability."),
        ScoreEntry("mean-variance", "A head that predicts the noise in each logit."),
        ScoreEntry("mc-dropout", "The same answer scored again under dropout.", dropout=True),
        ScoreEntry("ensemble", "The same answer scored by other models.", members=True),
        ScoreEntry(
            "composed", "The mean-variance head over the dropout passes and any members.", dropout=True
        ),
        ScoreEntry("combiner", "A logistic model of every other signal and the layer states."),
    )
}


def chosen_scores(methods: str | Sequence[str] | None, has_members: bool) -> list[ScoreEntry]:
    """`map` and the named scores, in the table's order. By default, those that need no dropout passes."""
    possible = [entry for entry in SCORES.values() if has_members or not entry.members]
    if methods is None:
        return [entry for entry in possible if not entry.dropout]
    given = methods.split(",") if isinstance(methods, str) else methods
    names = [str(name).strip().lower() for name in given]
    if names == ["all"]:
        return possible
    for name in names:
        if name not in SCORES:
            raise unknown_name("method for answers", name, SCORES)
        if SCORES[name] not in possible:
            raise InputError(f"The method {name} needs other models. Give each with --member.")
    if has_members and not {"ensemble", "composed", "combiner"} & set(names):
        raise InputError("None of the chosen methods uses --member. Add ensemble to --methods.")
    return [entry for entry in possible if entry.name in ("map", *names)]
