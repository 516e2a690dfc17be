"""Logits or probabilities that stand in for a model."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.data.cells import Where, fold, listed
from calibrant.data.columns import Columns, free_columns, is_counter, is_numeric, is_whole, named_columns
from calibrant.data.names import LABEL_NAMES, PREDICTION_WORDS, is_id_name, is_label_name, words
from calibrant.data.table import Table
from calibrant.data.vocabulary import Vocabulary

ScoreKind = Literal["logits", "probs"]

_FLOOR = 1e-15
_PREFIXES = {
    "logits": re.compile(r"logits?[_ .-](?=.)", re.IGNORECASE),
    "probs": re.compile(r"(p|probs?|proba|probability)[_ .-](?=.)", re.IGNORECASE),
    "either": re.compile(r"(scores?|pred)[_ .-](?=.)", re.IGNORECASE),
}


def score_columns(table: Table, columns: Columns) -> tuple[str, ...]:
    """The classes that a scores file has columns for, in its order and without a prefix such as p_."""
    return tuple(_candidates(table, named_columns(table, columns), "probs"))


def _candidates(table: Table, columns: Columns, kind: ScoreKind) -> dict[str, str]:
    """Class names and their columns. If some columns have a prefix, the others are not classes."""
    if not table.header:
        raise InputError(f"{table.name} needs a header that names `label` and a column for each class.")
    numeric = [
        name
        for name in free_columns(table, columns)
        if fold(name) not in LABEL_NAMES | {"text"} and is_numeric(table, name)
    ]
    # A column such as pred_label holds the model's answers, not its scores.
    answers = {name for name in numeric if words(name) & PREDICTION_WORDS and is_whole(table, name)}
    numeric = [name for name in numeric if name not in answers] or numeric
    for prefix in (_PREFIXES[kind], *_PREFIXES.values()):
        if found := {prefix.sub("", name, count=1): name for name in numeric if prefix.match(name)}:
            return found
    has_label = columns.label is not None or any(fold(name) in LABEL_NAMES for name in table.names)

    def is_bookkeeping(name: str) -> bool:
        """A class may be called "id" or "target", but its scores are not all whole numbers."""
        suspect = is_id_name(name) or (is_label_name(name) and not has_label) or is_counter(table, name)
        return suspect and is_whole(table, name)

    found = {name: name for name in numeric if not is_bookkeeping(name)}
    if not found:
        raise InputError(
            f"No columns of scores were found in {table.name}. {table.describe_columns()} "
            "With --scores, a file needs a column of numbers for each class."
        )
    return found


def find_score_columns(
    table: Table, columns: Columns, task: Task, kind: ScoreKind, usual: Sequence[str]
) -> list[str]:
    """The columns in the order of the task's labels, or just one for a binary task or a single target.

    `usual` are those of the first file. Others stand in for them only if they name the classes.
    """
    known = [name for name in map(table.find, usual) if name is not None]
    if usual and len(known) == len(usual):
        return known
    candidates, vocabulary = _candidates(table, columns, kind), Vocabulary(task.labels)
    count = len(task.labels)
    for match in (vocabulary.by_name, vocabulary.by_index):
        found = {match(label): name for label, name in candidates.items()}
        if all(index in found for index in range(count)):
            return [found[index] for index in range(count)]
    found = {vocabulary.by_name(label): name for label, name in candidates.items()}
    if task.kind == "binary" and 1 in found and len(candidates) == 1:
        return [found[1]]
    if len(usual) == 1:
        raise InputError(
            f"{table.name} has no column {usual[0]!r}, which held the scores in val. {table.describe_columns()} "
            "Give the scores that name."
        )
    if task.width == 1 and len(candidates) == 1 and 0 not in found:
        return list(candidates.values())
    missing = [label for index, label in enumerate(task.labels) if index not in found]
    raise InputError(
        f"{table.name} has no column of scores for {listed(missing)}. {table.describe_columns()} "
        "Name each class's column <label>, p_<label> or logit_<label>."
    )


def to_logits(
    scores: np.ndarray, task: Task, kind: ScoreKind, name: str, where: Where
) -> tuple[np.ndarray, list[str]]:
    """Check finite (rows, width) scores against their stated kind, and return logits and any warnings."""
    one_of_many = task.kind != "multilabel" and scores.shape[1] > 1
    if task.kind == "regression":
        if kind == "probs":
            raise InputError("A regression's outputs are not probabilities. Pass them with --scores logits.")
        return scores, []
    outside = (scores < -1e-6) | (scores > 1 + 1e-6)
    unbalanced = np.abs(scores.sum(1) - 1) > _rounding(scores) if one_of_many else np.zeros(len(scores), bool)
    if kind == "logits":
        doubt = (
            f"{name}: the logits all lie between 0 and 1{' and each row sums to 1' if one_of_many else ''}. "
            "They were used as logits; if they are probabilities, pass --scores probs."
        )
        return scores, [] if outside.any() or unbalanced.any() else [doubt]
    for row, column in np.argwhere(outside)[:1]:
        raise InputError(
            f"{where(row)}: {scores[row, column]:g} is not a probability between 0 and 1. "
            "If the scores are logits or log probabilities, pass --scores logits."
        )
    for row in np.flatnonzero(unbalanced)[:1]:
        raise InputError(
            f"{where(row)}: the probabilities sum to {scores[row].sum():.4g}, not 1. "
            "Give one column for each class, or pass --task multilabel if the labels are independent."
        )
    logs = np.log(np.maximum(scores, _FLOOR))
    return logs if one_of_many else logs - np.log(np.maximum(1 - scores, _FLOOR)), []


def _rounding(probs: np.ndarray) -> float:
    """How far a row's sum may stray from 1: the error of bfloat16, or of the decimals that were kept."""
    decimals = [d for d in (2, 3, 4) if np.allclose(probs, probs.round(d), rtol=0, atol=1e-7)]
    return min(max(0.01, probs.shape[1] * 0.5 * 10.0 ** -min(decimals, default=8)), 0.1) + 1e-9
