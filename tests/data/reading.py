"""Shorthands for the tests of the data package."""

import numpy as np

from calibrant.core.task import Task
from calibrant.data import Columns, read_rows, read_table

MOODS = Task("multiclass", ("negative", "neutral", "positive"))
FEELINGS = Task("multilabel", ("joy", "anger", "fear"))
SPAM = Task("binary", ("ham", "spam"))
VALUE = Task("regression", ("value",))


def rows_of(source, task=MOODS, *, labels="required", scores=None, label_map=None, prefer=None, **columns):
    table = read_table(source, "val")
    return read_rows(
        table, task, Columns(**columns), labels=labels, scores=scores, label_map=label_map, prefer=prefer
    )


def labelled(labels):
    return {"text": [f"row number {i}" for i in range(len(labels))], "label": labels}


def drawn(rows, classes, seed=0):
    """Normal logits, and labels that are sampled from their softmax."""
    rng = np.random.default_rng(seed)
    logits = 3 * rng.normal(size=(rows, classes))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)
