"""Shorthands for the tests of the data package."""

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
