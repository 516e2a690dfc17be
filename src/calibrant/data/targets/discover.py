"""Work out a task from labelled rows alone, for a model that has no head yet."""

from collections import Counter
from collections.abc import Sequence

from calibrant.core.columns import Columns
from calibrant.core.errors import InputError
from calibrant.core.task import Task, TaskKind
from calibrant.data.cells import as_number, as_text, fold, is_blank, is_list, listed, looks_numeric, share
from calibrant.data.columns import (
    as_flag,
    find_value_column,
    free_columns,
    is_flags,
    likeliest_other,
    named_columns,
)
from calibrant.data.names import LABEL_NAMES, PREDICTION_WORDS, is_id_name, is_label_name, words
from calibrant.data.table import Table
from calibrant.data.targets.labels import no_labels
from calibrant.data.targets.tasks import infer_task
from calibrant.data.targets.vocabulary import Vocabulary, as_index

_FEW_CLASSES = 20  # more distinct whole numbers than this are a quantity, unless they count up from 0 or 1


def discover_task(
    table: Table, columns: Columns, *, names: Sequence[str] | None, declared: TaskKind | None
) -> Task:
    """`names` and `declared` are the user's labels and kind of task, if they gave them."""
    if names is not None:
        return infer_task(table, columns, outputs=len(names), names=names, declared=declared)
    columns = named_columns(table, columns)
    found = [columns.label] if columns.label else _locate(table, free_columns(table, columns), declared)
    if len(found) > 1:
        return infer_task(table, columns, outputs=len(found), names=found, declared=declared)
    (column,) = found
    cells = [cell for cell in table.cells(column) if not is_blank(cell)]
    if declared == "regression" or (declared is None and _is_quantity(cells)):
        return Task("regression", (column if table.header else "value",))
    rows = _split(cells, declared)
    labels = tuple(table.origins[0].class_names.get(column) or _numbered(table, column) or _labels(rows))
    if "-100" in labels:
        raise InputError(
            f"{table.name}: column {column!r} holds -100, which marks rows to ignore. Remove those rows."
        )
    if len(labels) < 2 or (declared == "binary" and len(labels) > 2):
        raise InputError(
            f"{table.name}: a {declared or 'classification'} task cannot be learned from the labels "
            f"[{listed(labels, 6)}] in column {column!r}. Check --label-column{' and --task' if declared else ''}."
        )
    if len(labels) > max(_FEW_CLASSES, 0.8 * len(rows)):
        raise InputError(
            f"{table.name}: nearly every row has a label of its own in column {column!r}, such as "
            f"{listed(labels, 3)}. Name the right column with --label-column, or the labels with --labels."
        )
    if _are_vectors(rows):
        return infer_task(table, Columns(label=column), outputs=len(labels), names=labels, declared=declared)
    if declared == "multilabel" or any(len(row) != 1 for row in rows):
        return Task("multilabel", labels)
    return Task("binary" if len(labels) == 2 else "multiclass", labels)


def _locate(table: Table, free: Sequence[str], declared: TaskKind | None) -> list[str]:
    """One column of labels or values, or a 0/1 column for each label."""
    free = [name for name in free if not words(name) & PREDICTION_WORDS and not is_id_name(name)]
    if declared != "regression":
        plain = [name for name in free if fold(name) in LABEL_NAMES]
        likely = [name for name in free if is_label_name(name)]
        flags = [name for name in free if table.header and _only_flags(table, name)]
        if plain:  # Of label and label_text, the one with names.
            return [min(plain, key=lambda name: share(table.sample(name), looks_numeric))]
        if len(flags) > 1 and set(likely) <= set(flags):
            return flags
        if len(likely) > 1:
            raise InputError(
                f"{table.name}: the labels could be in any of the columns {listed(likely)}. "
                "Choose with --label-column."
            )
        if column := next(iter(likely or flags), None) or likeliest_other(table, free):
            return [column]
    if column := find_value_column(table, free, required=True, prefer=None):
        return [column]
    raise no_labels(table)


def _only_flags(table: Table, column: str) -> bool:
    """Most cells of a column of class indices may be 0 or 1 too."""
    return is_flags(table, column) and share(table.sample(column), lambda c: as_flag(c) is None) < 0.02


def _is_quantity(cells: Sequence[object]) -> bool:
    numbers = [number for cell in cells if (number := as_number(cell)) is not None]
    if len(numbers) <= len(cells) / 2 or any(is_list(cell) or "," in as_text(cell) for cell in cells):
        return False
    distinct = set(numbers)
    if not all(number.is_integer() for number in distinct):
        return True
    counts_up = min(distinct) in (0, 1) and len(distinct) > 0.9 * max(distinct)
    return len(distinct) > _FEW_CLASSES and not counts_up


def _split(cells: Sequence[object], declared: TaskKind | None) -> list[tuple[str, ...]]:
    """Each row's labels. A comma is part of a name unless what it separates also occurs in other company."""
    split = Vocabulary(()).split
    pieces = [split(cell) or () for cell in cells]
    if declared == "multilabel" or any(is_list(cell) or as_text(cell).startswith("[") for cell in cells):
        return pieces
    company = Counter(piece for row in set(pieces) for piece in set(row))
    if declared is None and max(company.values(), default=0) > 1:
        return pieces
    return [(as_text(cell).strip(),) for cell in cells]


def _numbered(table: Table, column: str) -> list[str]:
    """The names in `column`, in the order of another label column that numbers them from 0, if there is one."""
    for other in (name for name in table.names if fold(name) in LABEL_NAMES and name != column):
        pairs = {
            (as_index(as_text(n)), as_text(name).strip())
            for n, name in zip(*map(table.cells, (other, column)), strict=True)
        }
        names = dict(pairs)
        if set(names) == set(range(len(pairs))) and len(set(names.values())) == len(pairs):
            return [names[index] for index in range(len(pairs))]
    return []


def _are_vectors(rows: Sequence[tuple[str, ...]]) -> bool:
    """Whether each row is a 0/1 vector with an entry for each label."""
    alike = len({len(row) for row in rows}) == 1 and len(rows[0]) > 1
    return alike and all(as_flag(token) is not None for row in set(rows) for token in row)


def _labels(rows: Sequence[tuple[str, ...]]) -> list[str]:
    """Numbers in numerical order, then names in alphabetical order, each in its commonest spelling."""
    if _are_vectors(rows):
        return [str(index) for index in range(len(rows[0]))]
    spellings: dict[tuple[bool, float | str], str] = {}
    for token, _ in Counter(token for row in rows for token in row).most_common():
        number = as_number(token)
        if number is None or number != number:
            spellings.setdefault((True, fold(token)), token)
        else:
            spellings.setdefault((False, number), str(int(number)) if number.is_integer() else token)
    return [spellings[key] for key in sorted(spellings)]
