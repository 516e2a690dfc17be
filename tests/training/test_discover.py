import pandas as pd
import pytest

from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.data import Columns, read_rows, read_table
from calibrant.data.targets.discover import discover_task


def discover(columns, declared=None):
    size = len(next(iter(columns.values())))
    table = read_table(pd.DataFrame({"text": [f"some words {n}" for n in range(size)]} | columns), "train")
    task = discover_task(table, Columns(), names=None, declared=declared)
    assert len(read_rows(table, task, Columns(), labels="required").targets) == size
    return task


@pytest.mark.parametrize(
    ("columns", "declared", "kind", "labels"),
    [
        ({"label": ["spam", "ham", "Spam", "spam"]}, None, "binary", ("ham", "spam")),
        ({"label": [True, False]}, None, "binary", ("False", "True")),
        ({"label": [-1, 1, 1]}, None, "binary", ("-1", "1")),
        ({"stars": [10.0, 2.0, 1.0, 2.0]}, None, "multiclass", ("1", "2", "10")),
        ({"label": [*range(30)] * 2}, None, "multiclass", tuple(map(str, range(30)))),
        ({"label": [0, 1, 2], "label_text": ["c", "b", "a"]}, None, "multiclass", ("c", "b", "a")),
        (
            {"topic": ["Toys, Games", "Books", "Home, Garden"]},
            None,
            "multiclass",
            ("Books", "Home, Garden", "Toys, Games"),
        ),
        ({"tags": ["a,b", "b", "c|a", "[]"]}, None, "multilabel", ("a", "b", "c")),
        ({"labels": [[2], [0, 1], []]}, None, "multilabel", ("0", "1", "2")),
        ({"labels": [[0, 1, 1], [1, 0, 0]]}, None, "multilabel", ("0", "1", "2")),
        ({"id": [7, 8, 9], "toxic": [1, 0, 1], "rude": [1, 0, 0]}, None, "multilabel", ("toxic", "rude")),
        ({"label": ["a", "b"]}, "multilabel", "multilabel", ("a", "b")),
        ({"score": [0.5, 1.0, 3.25]}, None, "regression", ("score",)),
        ({"price": [100 + 7 * n for n in range(30)]}, None, "regression", ("price",)),
        ({"label": [1, 2, 3]}, "regression", "regression", ("label",)),
    ],
)
def test_the_task_comes_from_the_labels(columns, declared, kind, labels):
    assert discover(columns, declared) == Task(kind, labels)


@pytest.mark.parametrize(
    ("columns", "declared", "message"),
    [
        ({"label": ["a", "a"]}, None, "cannot be learned"),
        ({"label": ["a", "b", "c"]}, "binary", "cannot be learned"),
        ({"label": [f"n{n}" for n in range(30)]}, None, "a label of its own"),
        ({"topic": ["a", "b"], "sentiment": ["c", "d"]}, None, "any of the columns"),
        ({"body": ["more words come here", "and some other words"]}, None, "No column of labels"),
    ],
)
def test_labels_that_make_no_task_are_refused(columns, declared, message):
    with pytest.raises(InputError, match=message):
        discover(columns, declared)


def test_public_files(shared):
    def task_of(name):
        return discover_task(
            read_table(shared / "data" / name, "train"), Columns(), names=None, declared=None
        )

    assert task_of("goemotions/dev.tsv") == Task("multilabel", tuple(map(str, range(28))))
    assert task_of("sst2/dev.tsv") == Task("binary", ("0", "1"))
    assert task_of("banking77/test.csv").width == 77
