"""Scores and labels that are already in memory, under the same checks as files."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from calibrant.core.errors import InputError
from calibrant.core.task import Task, TaskKind
from calibrant.data.cells import as_text, counted, is_list, looks_numeric
from calibrant.data.columns import Columns, as_flag
from calibrant.data.labels import LabelColumns, read_targets
from calibrant.data.rows import Rows
from calibrant.data.scores import ScoreKind, to_logits
from calibrant.data.table import Origin, Table
from calibrant.data.tasks import infer_task


def array_rows(scores: np.ndarray, targets: Any | None, task: Task, kind: ScoreKind, name: str) -> Rows:
    """Scores are (rows, outputs), or (rows,) for one output."""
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

    for row, column in np.argwhere(~np.isfinite(values))[:1]:
        raise InputError(
            f"{where(row)}: {values[row, column]} is not a finite number. Correct or remove the row."
        )
    logits, warnings = to_logits(values, task, kind, source, where)
    labels, doubts = (None, []) if targets is None else _read(targets, task, name)
    if labels is not None and len(labels) != len(logits):
        raise InputError(
            f"The {name} split has {counted(len(logits), 'row')} of scores but {len(labels):,} labels."
        )
    note = f"{source}: {counted(len(logits), 'row')} of {kind} (in memory)"
    return Rows(scores=logits, targets=labels, note=note, warnings=(*warnings, *doubts))


def array_targets(values: Any, task: Task, name: str) -> np.ndarray:
    """Targets in the convention of `Task`, from names, indices, lists of either, or a 0/1 matrix."""
    return _read(values, task, name)[0]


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


def _read(values: Any, task: Task, name: str) -> tuple[np.ndarray, list[str]]:
    table = _label_table(values, name)
    if task.kind != "regression" or task.width == 1:
        return read_targets(table, LabelColumns("label"), task)
    rows = table.cells("label")
    for at, row in enumerate(rows):
        if not is_list(row) or len(row) != task.width:
            raise InputError(f"{table.where(at)}: expected {task.width} targets, but found {as_text(row)}.")
    wide = Table.of(table.origins[0], pd.DataFrame(rows, columns=task.labels), table.lines)
    return read_targets(wide, LabelColumns(each=task.labels), task)


def _label_table(values: Any, name: str) -> Table:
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
    return Table.of(Origin(source, "in memory"), frame, range(1, len(cells) + 1))
