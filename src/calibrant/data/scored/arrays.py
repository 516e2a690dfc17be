"""Scores and labels that are already in memory, under the same checks as files."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from calibrant.core.columns import Columns
from calibrant.core.errors import InputError
from calibrant.core.task import Task, TaskKind
from calibrant.data.cells import as_text, counted, is_list, looks_numeric
from calibrant.data.columns import as_flag
from calibrant.data.rows import Rows
from calibrant.data.scored.copies import ScoredRows
from calibrant.data.scored.scores import ScoreKind, check_logits, to_logits, unit_share
from calibrant.data.table import Origin, Table
from calibrant.data.targets.labels import LabelColumns, read_spelling, read_targets
from calibrant.data.targets.tasks import infer_task


def array_rows(
    scores: np.ndarray,
    targets: Any | None,
    task: Task,
    kind: ScoreKind,
    name: str,
    fitted: Columns | None = None,
) -> Rows:
    """Scores are (rows, outputs), or (rows,) for one output. `fitted` says how val was read."""
    source = f"The {name} scores"
    try:
        values = np.array(scores, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{source} must be an array of numbers, (rows, outputs): {error}") from error
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or not len(values) or values.shape[1] not in (task.width, len(task.labels)):
        raise InputError(
            f"{source} have the shape {values.shape}. Give (rows, {len(task.labels)}), with at least one row."
        )

    def where(row: int) -> str:
        return f"{source}, row {row + 1}"

    logits, share = to_logits(values, task, kind, source, where), None
    rows = Rows() if targets is None else labelled_rows(targets, task, name, fitted)
    if rows.targets is not None and len(rows.targets) != len(logits):
        raise InputError(
            f"The {name} split has {counted(len(logits), 'row')} of scores but {len(rows.targets):,} labels."
        )
    warnings = []
    if kind == "logits":
        warnings = check_logits(logits, task, source, (), fitted.unit_share if fitted else None)
        share = unit_share(logits)
    return replace(
        rows,
        scores=logits,
        columns=replace(rows.columns, unit_share=share),
        note=f"{source}: {counted(len(logits), 'row')} of {kind} (in memory)",
        warnings=(*warnings, *rows.warnings),
        scored=ScoredRows(task, logits, rows.targets),
    )


def infer_array_task(
    values: Any, *, outputs: int, names: Sequence[str] | None, declared: TaskKind | None
) -> Task:
    table = _label_table(values, "val")
    rows = table.sample("label")
    vectors = outputs > 1 and all(is_list(row) and len(row) == outputs for row in rows)
    if declared is None and vectors:
        cells = [cell for row in rows for cell in row]
        measured = any(isinstance(cell, float) and as_flag(cell) is None for cell in cells)
        declared = "regression" if measured and all(map(looks_numeric, cells)) else None
    if declared == "regression" and outputs > 1 and names is None:
        names = [str(index) for index in range(outputs)]
    return infer_task(table, Columns(label="label"), outputs=outputs, names=names, declared=declared)


def labelled_rows(
    values: Any, task: Task, name: str, fitted: Columns | None = None, classes: Sequence[str] = ()
) -> Rows:
    """Targets from names, indices, lists of either, or a 0/1 matrix. `classes` are the names of a `ClassLabel`."""
    table, found = _label_table(values, name, classes), LabelColumns("label")
    if task.kind != "regression":
        first = fitted.first_label if fitted else None
        targets, doubts = read_targets(table, found, task, first)
        spelling = read_spelling(table, found, task.labels, first)
        return Rows(
            targets=targets,
            columns=Columns(first_label=spelling.first),
            warnings=tuple(doubts),
            spelling=spelling,
        )
    if task.width == 1:
        return Rows(targets=read_targets(table, found, task)[0])
    rows = table.cells("label")
    for at, row in enumerate(rows):
        if not is_list(row) or len(row) != task.width:
            raise InputError(f"{table.where(at)}: expected {task.width} targets, but found {as_text(row)}.")
    wide = Table.of(table.origins[0], pd.DataFrame(rows, columns=task.labels), table.lines)
    return Rows(targets=read_targets(wide, LabelColumns(each=task.labels), task)[0])


def _label_table(values: Any, name: str, classes: Sequence[str] = ()) -> Table:
    """One column, `label`. A matrix gives a list in each cell, unless it is one column wide."""
    source = f"The {name} labels"
    array = values.to_numpy() if isinstance(values, pd.DataFrame) else values
    cells = array.tolist() if hasattr(array, "tolist") else array
    if not isinstance(cells, Sequence) or isinstance(cells, str) or not cells:
        raise InputError(f"{source} must be a list or array with an entry for each row, and not empty.")
    cells = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells]
    if all(isinstance(cell, list | tuple) and len(cell) == 1 for cell in cells):
        cells = [cell[0] for cell in cells]
    frame = pd.DataFrame({"label": pd.Series(cells, dtype=object)})
    return Table.of(
        Origin(source, "in memory", class_names={"label": classes}), frame, range(1, len(cells) + 1)
    )
