"""A table whose numeric columns are the inputs themselves."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from calibrant.core.columns import Columns
from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.data.cells import Where, as_name, as_number, as_text, fold, listed, read_numbers
from calibrant.data.columns import as_flag, free_columns, is_flags, is_numeric, is_whole, named_columns
from calibrant.data.names import LABEL_NAMES, is_id_name, is_label_name
from calibrant.data.rows import Rows
from calibrant.data.table import Table
from calibrant.data.targets.labels import LabelColumns, no_labels, read_targets


def _is_id(table: Table, column: str) -> bool:
    """By name and by content, as body_mass_index is a measurement."""
    cells = table.sample(column)
    return is_id_name(column) and is_whole(table, column) and len(set(map(as_text, cells))) > 0.9 * len(cells)


def _is_label(table: Table, column: str) -> bool:
    """By name and by content, as y may be a coordinate."""
    return is_label_name(column) and is_whole(table, column)


def label_column(table: Table, columns: Columns, features: Sequence[str], usual: str | None) -> str | None:
    """The user's choice, the `usual` column, or one with a likely name. With no header, it is the last."""
    columns = named_columns(table, columns)
    if columns.label is not None:
        return columns.label
    taken = set(map(table.find, features))
    free = [name for name in free_columns(table, columns) if name not in taken]
    if usual is not None and table.find(usual) in free:
        return table.find(usual)
    if not table.header:
        return free[-1] if free else None
    likely = [name for name in free if fold(name) in LABEL_NAMES][:1]
    likely = likely or [name for name in free if _is_label(table, name)]
    if len(likely) > 1:
        raise InputError(
            f"{table.name}: the labels could be in any of the columns {listed(likely)}. Choose with --label-column."
        )
    return likely[0] if likely else None


def feature_columns(table: Table, other: Table, columns: Columns) -> tuple[tuple[str, ...], list[str]]:
    """The numeric columns that both tables have, less ids and labels, and a warning for each kind left out."""
    reasons = {
        "do not hold numbers": lambda name: not (is_numeric(table, name) or is_flags(table, name)),
        "look like ids": lambda name: _is_id(table, name),
        "look like labels": lambda name: _is_label(table, name),
        f"are not in {other.name}": lambda name: other.find(name) is None,
    }
    kept, warnings = free_columns(table, named_columns(table, columns)), []
    for reason, applies in reasons.items():
        if left_out := list(filter(applies, kept)):
            kept = [name for name in kept if name not in left_out]
            warnings.append(
                f"Not used as features, as they {reason}: {listed(left_out, 6)}. --features names those to use."
            )
    if not kept:
        raise InputError(
            f"{table.name} and {other.name} share no column of numbers to learn from. {table.describe_columns()} "
            "For texts, give a MODEL to encode them, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    return tuple(kept), warnings


def read_features(
    table: Table,
    features: Sequence[str],
    task: Task,
    columns: Columns,
    *,
    labels: Literal["required", "optional", "none"],
    prefer: Columns,
) -> tuple[Rows, np.ndarray]:
    """The rows' labels and groups, and their `features` as (rows, features) float64."""
    if missing := [name for name in features if table.find(name) is None]:
        raise InputError(
            f"{table.name} has no column for the features {listed(missing, 6)}. {table.describe_columns()} "
            "Give every file the same feature columns."
        )
    values = table.numbers([table.require(name, "--features") for name in features], _numbers_or_flags)
    warnings = table.warnings
    label = group = targets = groups = None
    if labels != "none":
        label = label_column(table, columns, features, prefer.label)
        group = named_columns(table, columns).group or (prefer.group and table.find(prefer.group))
    if label is None and labels == "required":
        raise no_labels(table)
    if label is not None:
        targets, doubts = read_targets(table, LabelColumns(label), task)
        warnings += doubts
    if group:
        groups = [as_name(cell) for cell in table.cells(group)]
    note = table.note({"features": features, "label": [label], "group": [group]})
    chosen = Columns(label=label, group=group)
    return Rows(targets=targets, groups=groups, columns=chosen, note=note, warnings=tuple(warnings)), values


def _numbers_or_flags(cells: list[Any], where: Where, column: str) -> np.ndarray:
    if as_number(cells[0]) is None and as_flag(cells[0]) is not None:  # true and false, or yes and no
        cells = [cell if (flag := as_flag(cell)) is None else flag for cell in cells]
    return read_numbers(cells, where, column)
