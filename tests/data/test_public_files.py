"""The official files, each against pandas given the settings that the file is known to need."""

import csv

import pandas as pd
import pytest

from calibrant.core.task import Task
from calibrant.data import Columns, infer_task, read_label_map, read_label_names, read_table
from tests.data.reading import rows_of

BARE = {"sep": "\t", "header": None}
UNQUOTED = BARE | {"quoting": csv.QUOTE_NONE}


def oracle(path, **options):
    return pd.read_csv(path, dtype=str, keep_default_na=False, **options)


@pytest.mark.parametrize(
    ("name", "options", "text", "label", "names", "kind"),
    [
        ("goemotions/train.tsv", BARE, 0, 1, "goemotions/emotions.txt", "multilabel"),
        ("goemotions/dev.tsv", BARE, 0, 1, "goemotions/emotions.txt", "multilabel"),
        ("goemotions/test.tsv", BARE, 0, 1, "goemotions/emotions.txt", "multilabel"),
        ("banking77/train.csv", {}, "text", "category", "banking77/categories.json", "multiclass"),
        ("banking77/test.csv", {}, "text", "category", "banking77/categories.json", "multiclass"),
        ("sst2/dev.tsv", {"sep": "\t"}, "sentence", "label", None, "binary"),
        ("sst2/test-labeled.tsv", {"sep": "\t"}, "sentence", "label", None, "binary"),
        ("cola/in_domain_train.tsv", UNQUOTED, 3, 1, None, "binary"),
        ("cola/in_domain_dev.tsv", UNQUOTED, 3, 1, None, "binary"),
        ("cola/out_of_domain_dev.tsv", UNQUOTED, 3, 1, None, "binary"),
    ],
)
def test_official_files(shared, name, options, text, label, names, kind):
    path = shared / "data" / name
    names = names and read_label_names(shared / "data" / names)
    task = infer_task(
        read_table(path, "val"), Columns(), outputs=len(names or "01"), names=names, declared=None
    )
    rows, expected = rows_of(path, task), oracle(path, **options)
    if kind == "multilabel":
        found = [",".join(map(str, row.nonzero()[0])) for row in rows.targets]
    else:
        found = [task.labels[int(target)] for target in rows.targets.ravel()]
    assert (task.kind, rows.warnings) == (kind, ())
    assert (rows.texts, found) == (expected[text].tolist(), expected[label].tolist())


def test_emoint_in_ekman_groups(shared):
    data = shared / "data"
    task = Task("multilabel", read_label_names(data / "goemotions/emotions.txt"))
    label_map = read_label_map(data / "goemotions/ekman_mapping.json", task)
    rows = rows_of(str(data / "emoint/*.txt"), task, label_map=label_map, prefer=Columns("1", label="2"))
    expected = pd.concat([oracle(path, **UNQUOTED) for path in sorted(data.glob("emoint/*.txt"))])
    assert rows.coarse.task.labels == ("anger", "fear", "joy", "sadness")
    assert rows.texts == expected[1].tolist()
    assert [rows.coarse.task.labels[i] for i in rows.targets.argmax(1)] == expected[2].tolist()
