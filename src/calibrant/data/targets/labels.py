"""Turn label cells into targets."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.data.cells import as_number, as_text, fold, is_blank, listed, shown
from calibrant.data.columns import (
    as_flag,
    columns_named_for,
    find_label_column,
    find_value_column,
    is_flags,
    likeliest_other,
)
from calibrant.data.names import LABEL_NAMES
from calibrant.data.table import Origin, Table
from calibrant.data.targets.vocabulary import Vocabulary, as_index

Tokens = list[tuple[str, ...] | None]
"""Each row's labels as typed, or None where the cell is blank."""


@dataclass(frozen=True)
class LabelColumns:
    """One `column` of labels, or `each` label's own column, in the task's order."""

    column: str | None = None
    each: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return self.each if self.column is None else (self.column,)


def locate_labels(
    table: Table, free: Sequence[str], labels: Sequence[str], *, required: bool, prefer: str | None = None
) -> LabelColumns | None:
    """Where a classifier's labels are, among the columns in `free`."""
    plain = any(fold(name) in LABEL_NAMES for name in free)
    if not plain and (found := _flag_columns(table, free, labels)) is not None:
        return found
    column = find_label_column(table, free, Vocabulary(labels), required=required, prefer=prefer)
    if column is None and required:
        column = likeliest_other(table, free)
    return None if column is None else LabelColumns(column)


def _flag_columns(table: Table, free: Sequence[str], labels: Sequence[str]) -> LabelColumns | None:
    """A 0/1 column for each label, or for the second of two."""
    flags = {i: name for i, name in columns_named_for(table, free, labels).items() if is_flags(table, name)}
    if not table.header:  # With no names to go by, a full set of 0/1 columns is taken in order.
        flags = dict(enumerate(name for name in free if is_flags(table, name) and len(labels) > 2))
    if len(flags) == len(labels):
        return LabelColumns(each=tuple(flags[i] for i in range(len(labels))))
    if table.header and len(labels) == 2 and list(flags) == [1]:
        return LabelColumns(flags[1])
    if table.header and flags and (len(flags) > 1 or len(labels) == 2):
        missing = [label for i, label in enumerate(labels) if i not in flags]
        raise InputError(
            f"{table.name} has a 0/1 column for some labels, but none for {listed(missing)}. "
            "Add those columns, or name a column of labels with --label-column."
        )
    return None


def locate_values(
    table: Table, free: Sequence[str], labels: Sequence[str], *, required: bool, prefer: str | None = None
) -> LabelColumns | None:
    """Where a regression's targets are."""
    named = columns_named_for(table, free, labels)
    if len(labels) == 1:
        has_plain = any(fold(name) in LABEL_NAMES for name in free)
        own = None if has_plain or prefer in free else named.get(0)
        column = own or find_value_column(table, free, required=required, prefer=prefer)
        return None if column is None else LabelColumns(column)
    if len(named) == len(labels):
        return LabelColumns(each=tuple(named[i] for i in range(len(labels))))
    if named or required:
        missing = [label for i, label in enumerate(labels) if i not in named]
        raise InputError(f"{table.name} needs a column for each target, but has none for {listed(missing)}.")
    return None


def no_labels(table: Table) -> InputError:
    advice = "Name one with --label-column, or use a file that has labels."
    if table.names == ["text"] and table.origins[0].format == "in memory":
        advice = "Pass (texts, labels), or for several files a pattern or a list of Path."
    return InputError(f"No column of labels was found in {table.name}. {table.describe_columns()} {advice}")


def read_tokens(table: Table, column: str, vocabulary: Vocabulary) -> Tokens:
    split = cache(vocabulary.split)
    tokens = []
    for cell in table.cells(column):
        try:
            tokens.append(split(tuple(cell) if isinstance(cell, list) else cell))
        except TypeError:  # not hashable
            tokens.append(vocabulary.split(cell))
    # The order of a ClassLabel may not be the model's.
    names = [_class_names(origin, column, vocabulary) for origin in table.origins]
    if not any(names):
        return tokens
    return [
        row and tuple(names[part].get(token, token) for token in row)
        for row, part in zip(tokens, table.parts.tolist(), strict=True)
    ]


def _class_names(origin: Origin, column: str, vocabulary: Vocabulary) -> dict[str, str]:
    """A ClassLabel's names by index, if they are the model's, or if one shows that the indices are not."""
    classes = origin.class_names.get(column) or ()
    found = [vocabulary.by_name(name) for name in classes]
    moved = any(at not in (None, i) and as_number(classes[i]) is None for i, at in enumerate(found))
    names = {text: name for i, name in enumerate(classes) for text in (str(i), str(float(i)))}
    return names if moved or None not in found else {}


def _resolved(
    table: Table, column: str, vocabulary: Vocabulary, tokens: Collection[str], first: int | None
) -> tuple[dict[str, int | None], str | None]:
    origin = table.origins[0]
    if origin.class_names.get(column):
        first = None if _class_names(origin, column, vocabulary) else 0
    return vocabulary.resolve(tokens, first)


@dataclass(frozen=True)
class Spelling:
    """How a file writes each of the task's labels: by name, or as indices that count from `first`."""

    typed: tuple[str, ...] = ()
    first: int | None = None

    @property
    def named(self) -> bool:
        return not all(as_flag(name) is not None or as_index(name) is not None for name in self.typed)


def read_spelling(
    table: Table, found: LabelColumns, labels: Sequence[str], first: int | None = None
) -> Spelling:
    if found.column is None:
        return Spelling(tuple(labels))
    vocabulary = Vocabulary(labels)
    tokens = {token for row in set(read_tokens(table, found.column, vocabulary)) for token in row or ()}
    indices = _resolved(table, found.column, vocabulary, tokens, first)[0]
    by_name = all(vocabulary.by_name(token) == index for token, index in indices.items())
    if not by_name or list(labels) == list(map(str, range(len(labels)))):
        for start in (0, 1, -1):
            numbers = {index: start + place for place, index in enumerate(vocabulary.in_order(start))}
            if all(
                index is not None and as_index(token) == numbers[index] for token, index in indices.items()
            ):
                return Spelling(tuple(str(numbers[index]) for index in range(len(labels))), start)
    typed = {index: token for token, index in sorted(indices.items())}
    return Spelling(tuple(typed.get(index, label) for index, label in enumerate(labels)))


def read_membership(
    table: Table, found: LabelColumns, labels: Sequence[str], first: int | None = None
) -> tuple[np.ndarray, list[str]]:
    """Which labels each row has, as (rows, labels) booleans, and any warnings."""
    if found.column is None:
        return np.stack([_read_flags(table, name) for name in found.each], 1), []
    vocabulary = Vocabulary(labels)
    _check_header_is_not_data(table, found.column, vocabulary)
    tokens = read_tokens(table, found.column, vocabulary)
    if None in tokens:
        raise InputError(
            f"{table.where(tokens.index(None))}: the label in column {found.column!r} is blank. "
            "Fill it in or remove the row. In a multi-label file, write [] for a row with no labels."
        )
    codes: dict[tuple[str, ...], int] = {}  # Each distinct cell is read once.
    coded = [codes.setdefault(row or (), len(codes)) for row in tokens]
    rows, distinct = list(codes), set[str]().union(*codes)
    if all(len(row) == len(labels) for row in rows) and all(as_flag(t) is not None for t in distinct):
        flags = {token: as_flag(token) for token in distinct}  # one 0/1 vector a row
        return np.array([[flags[token] for token in row] for row in rows], dtype=bool)[coded], []
    indices, doubt = _resolved(table, found.column, vocabulary, distinct, first)
    if None in indices.values():
        at, token = next((coded.index(i), t) for i, row in enumerate(rows) for t in row if indices[t] is None)
        error = vocabulary.unknown(token, f"{table.where(at)}, column {found.column!r}")
        if at == 0 and not table.header:
            raise InputError(f"{error} If this row is a header, call the columns text and label.")
        raise error
    member = np.zeros((len(rows), len(labels)), dtype=bool)
    chosen = np.array([indices[token] for row in rows for token in row], dtype=np.int64)
    member[np.repeat(np.arange(len(rows)), [len(row) for row in rows]), chosen] = True
    return member[coded], [f"{table.name}: the values in column {found.column!r} {doubt}."] if doubt else []


def _check_header_is_not_data(table: Table, column: str, vocabulary: Vocabulary) -> None:
    doubtful = table.header and fold(column) not in LABEL_NAMES and not is_flags(table, column)
    if doubtful and vocabulary.by_name(column) is not None:
        raise InputError(
            f"{table.name}: the first row looks like a header, but {column!r} in it is a label. "
            "Add a header line, such as text,label."
        )


def _read_flags(table: Table, column: str) -> np.ndarray:
    cells = table.cells(column)
    flags = [as_flag(cell) for cell in cells]
    if None in flags:
        row = flags.index(None)
        found = "is blank" if is_blank(cells[row]) else f"holds {shown(cells[row])}"
        raise InputError(f"{table.where(row)}: the label column {column!r} {found}. Write 0 or 1.")
    return np.array(flags, dtype=bool)


def membership_targets(table: Table, member: np.ndarray, task: Task) -> np.ndarray:
    """Targets in the convention of `Task`."""
    if task.kind == "multilabel":
        return member.astype(np.float32)
    for row in np.flatnonzero(member.sum(1) != 1)[:1]:
        held = [task.labels[index] for index in np.flatnonzero(member[row])]
        has = f"the labels {listed(held)}" if held else "no label"
        raise InputError(
            f"{table.where(row)} has {has}, but a {task.kind} "
            "task needs exactly one. Correct the row, or pass --task multilabel."
        )
    return member[:, 1:].astype(np.float32) if task.kind == "binary" else member.argmax(1).astype(np.int64)


def read_targets(
    table: Table, found: LabelColumns, task: Task, first: int | None = None
) -> tuple[np.ndarray, list[str]]:
    """`first` is where indices counted from in val."""
    if task.kind != "regression":
        member, warnings = read_membership(table, found, task.labels, first)
        return membership_targets(table, member, task), warnings
    if len(found.names) != task.width:
        raise InputError(f"{table.name} needs one column for each of the targets {listed(task.labels)}.")
    values = table.numbers(found.names)
    says_total = any("total" in fold(as_text(cell)) for cell in table.frame.iloc[-1])
    if says_total and len(values) > 2 and np.allclose(values[-1], values[:-1].sum(0), rtol=1e-4):
        raise InputError(f"{table.where(len(values) - 1)} is a total of the rows above it. Remove it.")
    return values, []
