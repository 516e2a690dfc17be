"""Work out the kind of task from the model's outputs and the labels in the data."""

from collections import Counter
from collections.abc import Sequence

from calibrant.core.columns import Columns
from calibrant.core.errors import InputError
from calibrant.core.task import Task, TaskKind
from calibrant.data.cells import (
    as_number,
    as_text,
    counted,
    fold,
    is_blank,
    listed,
    looks_numeric,
    share,
    shown,
)
from calibrant.data.columns import as_flag, columns_named_for, free_columns, is_flags, named_columns
from calibrant.data.names import LABEL_NAMES, TRUE_WORDS, is_label_name, words
from calibrant.data.table import Table
from calibrant.data.targets.labels import (
    LabelColumns,
    locate_labels,
    locate_values,
    no_labels,
    read_membership,
    read_spelling,
    read_tokens,
)
from calibrant.data.targets.vocabulary import IGNORED, Vocabulary, as_index

# What people call a lone column of scores. None of these names a class.
_ANONYMOUS = {"0", "1", "label_0", "p", "prob", "probs", "proba", "probability", "logit", "logits", "score"}
_ANONYMOUS |= {"scores", "pred", "prediction", "output", "confidence", "y_pred", "y_prob", "y_score"}
_NEGATIVE = {"no", "false", "negative", "neg"}


def infer_task(
    table: Table, columns: Columns, *, outputs: int, names: Sequence[str] | None, declared: TaskKind | None
) -> Task:
    """`outputs` counts the model's logits. `names` are its labels, or None if it has only generic ones."""
    columns = named_columns(table, columns)
    if names is not None and len(names) != outputs and (outputs, len(names)) != (1, 2):
        raise InputError(
            f"The model has {counted(outputs, 'output')}, but there are {counted(len(names), 'label name')}: "
            f"{listed(names)}. Give one name for each output with --labels."
        )
    for name, uses in Counter(names or ()).most_common(1):
        if uses > 1:
            raise InputError(
                f"The model gives {uses} of its outputs the name {name!r}. Give each its own name with --labels."
            )
    if outputs == 1:
        return _one_output(table, columns, names, declared)
    if declared == "binary" and outputs > 2:
        raise InputError(f"A binary task has one or two outputs, but the model has {outputs}. Change --task.")
    labels = tuple(names or map(str, range(outputs)))
    free = free_columns(table, columns)
    if declared == "regression":
        if names is None and len(columns_named_for(table, free, labels)) < outputs:
            raise _needs_names(table, outputs, "there is no telling which column goes with which output")
        return Task("regression", labels)
    single: TaskKind = "binary" if outputs == 2 else "multiclass"
    if declared is None or names is None:
        if names is None and columns.label is None:
            _check_flags_have_an_order(table, free, labels)
        found = _locate(table, columns, labels)
        if names is None and found.column is not None:
            _check_indices(table, found.column, labels)
            spelling = read_spelling(table, found, labels)
            labels = spelling.typed if spelling.first else labels  # Predictions count as the labels do.
        if declared is None and (read_membership(table, found, labels)[0].sum(1) != 1).any():
            declared = "multilabel"
    return Task("multilabel" if declared == "multilabel" else single, labels)


def _locate(table: Table, columns: Columns, labels: Sequence[str]) -> LabelColumns:
    if columns.label is not None:
        return LabelColumns(columns.label)
    found = locate_labels(table, free_columns(table, columns), labels, required=True)
    if found is None:
        raise no_labels(table)
    return found


def _needs_names(table: Table, outputs: int, reason: str) -> InputError:
    return InputError(
        f"{table.name}: the model does not name its {counted(outputs, 'output')}, so {reason}. "
        "Pass --labels with the names in the order of the outputs (negative first, if there are two)."
    )


def _check_flags_have_an_order(table: Table, free: Sequence[str], labels: Sequence[str]) -> None:
    if table.header and not any(map(is_label_name, free)):
        flags = [name for name in free if is_flags(table, name)]
        if len(flags) >= len(labels) and len(columns_named_for(table, flags, labels)) < len(labels):
            raise _needs_names(table, len(labels), f"the columns {listed(flags)} cannot be matched to them")


def _check_indices(table: Table, column: str, labels: Sequence[str]) -> None:
    vocabulary = Vocabulary(labels)
    tokens = dict.fromkeys(
        t for row in dict.fromkeys(read_tokens(table, column, vocabulary)) for t in row or ()
    )
    verbal = [
        token
        for token in tokens
        if as_index(token) is None and as_flag(token) is None and not looks_numeric(token)
    ]
    if 2 * len(verbal) > len(tokens):
        raise _needs_names(table, len(labels), f"labels such as {shown(verbal[0])} cannot be matched to them")


def _one_output(
    table: Table, columns: Columns, names: Sequence[str] | None, declared: TaskKind | None
) -> Task:
    if declared == "multiclass":
        raise InputError(
            "A multiclass task needs an output for each class, but the model has one. Change --task."
        )
    if names is not None and len(names) == 2:
        if declared == "regression":
            raise InputError(
                f"A regression with one output has one target, not {listed(names)}. Check --labels."
            )
        return Task("binary", tuple(names))
    name = names[0] if names and fold(names[0]) not in _ANONYMOUS else None
    regression = Task("regression", (name or "value",))
    if declared == "regression":
        return regression
    column = _lone_label_column(table, columns, name)
    cells = [cell for cell in table.cells(column) if not is_blank(cell)]
    values = list({fold(text): text for text in dict.fromkeys(as_text(c).strip() for c in cells)}.values())
    signs = {as_index(value) for value in values} == {-1, 1}
    if signs or all(as_flag(value) is not None for value in values):
        is_negative = name is not None and fold(name) in _NEGATIVE
        if name is not None and not is_negative:
            return Task("binary", (f"not {name}", name))
        spellings = [
            pair for pair in (("false", "true"), ("no", "yes")) if set(map(fold, values)) <= set(pair)
        ]
        pair = spellings[0] if spellings and values else ("0", "1")
        if is_negative:  # The output is the score of what the labels call 0.
            return Task("binary", ("1", "-1") if signs else pair[::-1])
        return Task("binary", pair)
    numbers = sorted({number for value in values if (number := as_number(value)) is not None})
    others = [value for value in values if as_flag(value) is None]
    if len({as_number(value) for value in others}) == 1 and as_number(others[0]) in IGNORED:
        raise InputError(
            f"{table.where([as_text(cell).strip() for cell in table.cells(column)].index(others[0]))}: "
            f"the label {others[0]} is neither 0 nor 1. If it marks rows to ignore, remove those rows. "
            "If the labels are quantities, pass --task regression."
        )
    if len(numbers) == len(values) == 2 and len(cells) >= 10 and all(map(float.is_integer, numbers)):
        return Task("binary", tuple(f"{number:.0f}" for number in numbers))
    if (
        name is not None
        and len(others := [value for value in values if fold(value) != fold(name)]) < len(values) <= 2
    ):
        return Task("binary", (others[0] if others else f"not {name}", name))
    if share(cells, looks_numeric) <= 0.5 and len(values) <= 2:
        raise _needs_names(table, 1, f"there is no telling which of {listed(values)} is the positive label")
    if declared is None and share(cells, looks_numeric) > 0.5:
        return regression
    wanted = "two labels" if declared else "two labels or numbers"
    soft = "Soft labels are not read. " if numbers and 0 <= numbers[0] <= numbers[-1] <= 1 else ""
    raise InputError(
        f"{table.name}: a model with one output needs {wanted}, "
        f"but column {column!r} holds {listed(values, 6)}. {soft}Check --label-column, --labels and --task."
    )


def _lone_label_column(table: Table, columns: Columns, name: str | None) -> str:
    """The labels of a model with one output may be classes or numbers."""
    if columns.label is not None:
        return columns.label
    free = free_columns(table, columns)
    for plain in free:
        if fold(plain) in LABEL_NAMES:
            return plain
    likely = [other for other in free if is_label_name(other)]
    if len(truths := [other for other in likely if words(other) & TRUE_WORDS]) == 1:
        return truths[0]
    if len(likely) == 1 and len(set(map(as_text, table.sample(likely[0])))) == 2:
        return likely[0]
    classes = [other for other in likely if is_flags(table, other)]
    found = None if classes else locate_values(table, free, [name or "value"], required=True)
    return (found or _locate(table, columns, (f"not {name}", name) if name else ("0", "1"))).names[0]
