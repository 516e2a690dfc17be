"""Read the files of `fuse`, and turn their rows into features, with or without a model."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd

from calibrant.commands.fuse import Fusing
from calibrant.core.errors import InputError
from calibrant.core.options import Loading, Reading, as_names
from calibrant.core.task import Task
from calibrant.data import Columns, Table, read_label_names, read_table
from calibrant.data.cells import as_text, listed
from calibrant.data.columns import free_columns, named_columns
from calibrant.data.features import feature_columns, label_column
from calibrant.data.targets.discover import discover_task
from calibrant.data.targets.labels import locate_labels, no_labels
from calibrant.data.targets.vocabulary import Vocabulary
from calibrant.sources.base import Source
from calibrant.sources.features import ModelFeatures, Numbers, number_table
from calibrant.sources.rows import Opened, Split, open_rows

log = logging.getLogger("calibrant")


def read_splits(
    model: Any, fusing: Fusing, reading: Reading, loading: Loading
) -> tuple[Source, dict[str, Split], list[str]]:
    """Gold, cheap and any test rows, all checked, and the warnings that are about no one of them."""
    given = {name: rows for name in ("gold", "cheap", "test") if (rows := getattr(fusing, name)) is not None}
    if model is None:
        if reading.text_column or reading.text_pair_column or loading.max_length:
            raise InputError(
                "Texts need a MODEL to encode them. Give one, or leave out the options for texts."
            )
        source, opened, warnings = _of_numbers(given, fusing, reading)
    elif fusing.features is not None:
        raise InputError("--features names columns to use in place of a model. Leave out one of the two.")
    else:
        from calibrant.models.embedding import open_embedder  # It imports transformers, which tables spare.

        opened = {name: open_rows(rows, name, "required") for name, rows in given.items()}
        task, warnings = _find_task(opened, dict.fromkeys(opened, reading.columns.label), reading)
        source = ModelFeatures(task=task, models=(open_embedder(model, **loading.running),))
    splits = {}
    for name, rows in opened.items():
        splits[name] = source.read(rows, name, "required", reading.columns)
        source = replace(source, columns=splits["gold"].rows.columns)
        log.info(splits[name].rows.note)
    return source, splits, warnings


def _of_numbers(
    given: dict[str, Any], fusing: Fusing, reading: Reading
) -> tuple[Source, dict[str, Opened], list[str]]:
    columns, warnings = reading.columns, list[str]()
    gold = number_table(given["gold"], "gold", "required")
    names = tuple(dict.fromkeys(gold.require(name, "--features") for name in as_names(fusing.features)))
    if (label := label_column(gold, columns, names, None)) is None:
        raise no_labels(gold)
    cheap = number_table(given["cheap"], "cheap", "required", [name for name in gold.names if name != label])
    if not names:
        names, warnings = feature_columns(gold, cheap, replace(columns, label=label))
    if label in names:
        raise InputError(f"{label!r} holds the labels, so it cannot be a feature. Change --features.")
    opened: dict[str, Opened] = {"gold": gold, "cheap": cheap}
    if "test" in given:
        opened["test"] = number_table(given["test"], "test", "required", names)
    label_of = {"gold": label, "cheap": label_column(cheap, columns, names, label)}
    task, doubts = _find_task(opened, label_of, reading)
    return Numbers(task=task, names=names), opened, warnings + doubts


def _find_task(
    opened: dict[str, Opened], label_of: dict[str, str | None], reading: Reading
) -> tuple[Task, list[str]]:
    """The classes are the user's, or the gold file's with any more that the cheap file has."""
    if reading.labels is not None:
        labels = read_label_names(reading.labels)
        if len(labels) < 2:
            raise InputError(f"--labels names only {labels[0]!r}. Name every class.")
        return Task("binary" if len(labels) == 2 else "multiclass", labels), []

    gold, cheap = (_as_table(opened[name], name) for name in ("gold", "cheap"))
    task = discover_task(gold, replace(reading.columns, label=label_of["gold"]), names=None, declared=None)
    if task.kind not in ("binary", "multiclass"):
        raise InputError(
            f"The gold labels are those of a {task.kind} task, but fuse needs one class for each row. "
            "Check --label-column, or name the classes with --labels."
        )
    if not (extra := _more_classes(cheap, replace(reading.columns, label=label_of["cheap"]), task)):
        return task, []
    return Task("multiclass", (*task.labels, *extra)), [
        f"Only cheap rows have the labels {listed(extra, 6)}. They are kept as classes, but no gold row can "
        "check them. If they mean that no label was found, remove those rows."
    ]


def _as_table(rows: Opened, name: str) -> Table:
    """Of tensors, their labels alone."""
    if isinstance(rows, Table):
        return rows
    cells = rows.labels.reshape(-1) if rows.labels.size == len(rows.labels) else rows.labels
    return read_table(pd.DataFrame({"label": cells.tolist()}), name)


def _more_classes(cheap: Table, columns: Columns, task: Task) -> list[str]:
    """Classes that only the cheap file has, if it also has all the others and so names them the same way."""
    with suppress(InputError):  # Reading the cheap rows gives a better message.
        columns = named_columns(cheap, columns)
        free = [columns.label] if columns.label else free_columns(cheap, columns)
        found = locate_labels(cheap, free, task.labels, required=True)
        if found is not None and found.column is not None:
            cells = pd.Series(list(map(as_text, cheap.cells(found.column))), name="label")
            few = read_table(cells.groupby(cells).head(2).to_frame(), "cheap")
            wider, known = discover_task(few, Columns(), names=None, declared=None), Vocabulary(task.labels)
            extra = [label for label in wider.labels if known.by_name(label) is None]
            if wider.kind == "multiclass" and len(wider.labels) - len(extra) == len(task.labels):
                return extra
    return []
