"""Decide which questions play which part. A passage's questions stay together."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from calibrant.core.errors import InputError
from calibrant.data import assign_folds, group_ids
from calibrant.data.qa import LabelledQuestions
from calibrant.engine.splitting import FOLDS, Part

_FEWEST_PASSAGES = 20


@dataclass(frozen=True)
class QuestionLayout:
    parts: dict[str, Part]
    notes: list[str]
    warnings: list[str]


def lay_out_questions(splits: Mapping[str, LabelledQuestions], *, holdout: bool, seed: int) -> QuestionLayout:
    """Test, and holdout if it is needed, come out of val unless they were given."""
    notes, warnings = [], []
    passages = {question.context for question in splits["val"].questions} - {""}
    by_passage = len(passages) >= _FEWEST_PASSAGES
    if passages and not by_passage:
        warnings.append(
            f"Val has too few passages ({len(passages)}) to split by passage, so it was split by question. "
            "The results and any guarantee hold only for new questions about these same passages."
        )
    parts = _grouped(splits, by_passage)
    unanswerable = np.array([not question.answers for question in splits["val"].questions], dtype=np.int64)
    for name, shares in (("test", 3), ("holdout", 2)):
        if name not in parts and (name == "test" or holdout):
            val = parts["val"]
            taken = assign_folds(val.groups, unanswerable[val.rows], shares, seed) == 0
            parts[name], parts["val"] = val.where(taken, name), val.where(~taken)
            notes.append(f"No {name} split was given, so {len(parts[name]):,} questions of val serve as one.")
    if (left := len(np.unique(parts["val"].groups))) < FOLDS:
        raise InputError(
            f"Only {left} distinct questions or groups of val are left to fit on, and {FOLDS} are needed. "
            "Give more questions; a few hundred are a good start."
        )
    if shared := np.isin(parts["test"].groups, parts["val"].groups).sum():
        warnings.append(
            f"{shared:,} of the {len(parts['test']):,} test questions share their passage, wording or "
            "group with val, which can flatter the results."
        )
    if "holdout" in parts and (seen := np.isin(parts["holdout"].groups, parts["val"].groups)).any():
        reason = "a guarantee needs questions that played no part in fitting"
        if seen.all():
            raise InputError(f"Every holdout question shares its passage or wording with val, but {reason}.")
        parts["holdout"] = parts["holdout"].where(~seen)
        warnings.append(
            f"Left out of holdout: {seen.sum():,} questions that share their passage, wording or group "
            f"with val, because {reason}."
        )
    return QuestionLayout(parts, notes, warnings)


def _grouped(splits: Mapping[str, LabelledQuestions], by_passage: bool) -> dict[str, Part]:
    """Groups are numbered across all splits, so that equal numbers reveal overlap."""
    ids = [
        question.context if by_passage and question.context else f"{question.text}\n{question.context}"
        for split in splits.values()
        for question in split.questions
    ]
    groups = group_ids(ids, [group for split in splits.values() for group in split.groups])
    pieces = np.split(groups, np.cumsum([len(split.questions) for split in splits.values()])[:-1])
    return {
        name: Part(name, name, np.arange(len(own)), own) for name, own in zip(splits, pieces, strict=True)
    }
