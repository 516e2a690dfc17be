"""Turn what a user passes for a split into checked rows, whether it is a table, tensors or scores."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from calibrant import data as tables
from calibrant.core.encoded import Inputs
from calibrant.core.errors import InputError
from calibrant.core.task import Task, TaskKind
from calibrant.data import Columns, LabelMap, Rows, ScoreKind, Table
from calibrant.models import Model, TextInputs, is_tensor_data, tensor_rows

Labels = Literal["required", "optional", "none"]
_COLUMNS = (list, np.ndarray, torch.Tensor, pd.Series)
# To inspect a model with, before the task says which column holds the labels.
_SAMPLE_TEXTS = ["This is a short text.", "And this one is a little longer, so that one is padded."]


@dataclass(frozen=True)
class Split:
    """Checked rows, and the model's view of them. There are no `inputs` when the rows are scores."""

    name: str
    rows: Rows
    inputs: Inputs | None

    def __len__(self) -> int:
        return len(self.rows if self.inputs is None else self.inputs)

    def ids(self) -> list[str]:
        """Equal for duplicate rows.

        Different inputs can share rounded or saturated scores. So a row is known by its scores only if no
        other row has them, and few rows tie at all. Otherwise it is known by its place among these very scores.
        """
        if self.inputs is not None:
            return self.inputs.ids()
        assert self.rows.scores is not None
        rows = [row.tobytes() for row in self.rows.scores]
        counts, whole = Counter(rows), hashlib.sha256(b"".join(rows)).hexdigest()
        telling = len(counts) > 0.9 * len(rows)
        return [
            hashlib.sha256(row).hexdigest() if telling and counts[row] == 1 else f"{whole} {place}"
            for place, row in enumerate(rows)
        ]


@dataclass(frozen=True)
class Arrays:
    """Data that came as tensors or arrays, with its labels not yet checked."""

    name: str
    inputs: Inputs | None
    scores: np.ndarray | None
    labels: Any


@dataclass(frozen=True)
class Reader:
    """Reads splits for a model, or for `scores` if there is none. `prefer` holds a predictor's own columns."""

    model: Model | None = None
    scores: ScoreKind | None = None
    columns: Columns = field(default_factory=Columns)
    prefer: Columns | None = None

    def holds_arrays(self, source: Any) -> bool:
        if self.scores is None:
            return is_tensor_data(source)
        pair = isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], _COLUMNS)
        return pair or isinstance(source, np.ndarray | torch.Tensor)

    def open(self, source: Any, name: str, labels: Labels) -> Table | Arrays:
        if isinstance(source, Table):
            return source
        source = _joined(source, name, has_texts=self.scores is None)
        if not self.holds_arrays(source):
            return tables.read_table(source, name)
        if self.scores is None:
            inputs, targets = tensor_rows(source, name, labelled=True if labels == "required" else None)
            return Arrays(name, inputs, None, targets)
        scores, targets = source if isinstance(source, tuple) else (source, None)
        if targets is None and labels == "required":
            raise InputError(f"The {name} split has scores but no labels. Pass it as (scores, labels).")
        try:
            return Arrays(name, None, np.asarray(_plain(scores), dtype=np.float64), _plain(targets))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The {name} scores must be an array of numbers, (rows, outputs): {error}"
            ) from error

    def find_task(
        self, opened: Table | Arrays, names: Sequence[str] | None, declared: TaskKind | None
    ) -> Task:
        """The task, from the model's outputs and this split's labels."""
        if self.model is not None:
            if isinstance(opened, Table):
                check_takes_text(self.model, opened.name)
            sample = opened.inputs if isinstance(opened, Arrays) else TextInputs(_SAMPLE_TEXTS)
            assert sample is not None
            self.model.inspect(sample)
            outputs = self.model.outputs
            names, declared = names or self.model.label_names, declared or self.model.declared_task
        elif isinstance(opened, Arrays):
            assert opened.scores is not None
            outputs = opened.scores.shape[1] if opened.scores.ndim > 1 else 1
        else:
            found = tables.score_columns(opened, self.columns)
            outputs, names = len(found), names or found
        if isinstance(opened, Arrays):
            return tables.infer_array_task(opened.labels, outputs=outputs, names=names, declared=declared)
        return tables.infer_task(opened, self.columns, outputs=outputs, names=names, declared=declared)

    def read(
        self, opened: Table | Arrays, name: str, task: Task, labels: Labels, label_map: LabelMap | None = None
    ) -> Split:
        if isinstance(opened, Table):
            check_takes_text(self.model, opened.name)
            rows = tables.read_rows(
                opened,
                task,
                self.columns,
                labels=labels,
                scores=self.scores,
                label_map=label_map,
                prefer=self.prefer,
            )
            inputs = None if rows.texts is None else TextInputs(rows.texts, rows.pairs)
            if self.model is not None and inputs is not None:
                self.model.check_prompts(inputs, opened.where)
            return Split(name, rows, inputs)
        if task.options:
            raise InputError(f"The {name} split is tensors, but multiple choice needs a table of questions.")
        if label_map is not None or self.columns.group is not None:
            raise InputError(
                f"The {name} split is tensors or arrays, but label_map and group_column work only on tables. "
                "Leave them out, or give a DataFrame."
            )
        given = None if labels == "none" else opened.labels
        if opened.inputs is None:
            assert opened.scores is not None and self.scores is not None
            return Split(name, tables.array_rows(opened.scores, given, task, self.scores, name), None)
        rows = Rows(note=f"{name}: {len(opened.inputs):,} rows of tensors")
        if given is not None:
            rows = replace(rows, targets=tables.array_targets(given, task, name))
        return Split(name, rows, opened.inputs)

    def split(
        self, source: Any, name: str, task: Task, labels: Labels, label_map: LabelMap | None = None
    ) -> Split:
        return self.read(self.open(source, name, labels), name, task, labels, label_map)


def check_takes_text(model: Model | None, table: str) -> None:
    if model is not None and not model.takes_text:
        raise InputError(
            f"{table} is a table, but {model.name} takes tensors. From Python, pass (inputs, labels) "
            "or a DataLoader."
        )


def with_labels_beside(source: Any, labels: Sequence[str], *, has_texts: bool) -> Any:
    """A labelled pair to predict on, as one table. A second part that holds other texts is a row of its own."""
    if _ends_in_column(source) and all(cell in labels for cell in source[1] if isinstance(cell, str)):
        return _joined(source, "input", has_texts=has_texts)
    return source


def _ends_in_column(source: Any) -> bool:
    return isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], _COLUMNS)


def _joined(source: Any, name: str, *, has_texts: bool) -> Any:
    """(DataFrame, labels) or (texts, labels) as one table. Anything else stays as it is."""
    if not _ends_in_column(source):
        return source
    first, labels = source
    if has_texts and isinstance(first, _COLUMNS) and len(first) and isinstance(next(iter(first)), str):
        first = pd.DataFrame({"text": list(first)})
    if not isinstance(first, pd.DataFrame):
        return source
    if len(first) != len(labels):
        raise InputError(f"The {name} split has {len(first):,} rows but {len(labels):,} labels.")
    return first.assign(label=labels if isinstance(labels, list) else labels.tolist())


def _plain(values: Any) -> Any:
    if not isinstance(values, torch.Tensor):
        return values
    values = values.detach().cpu()
    return (values.double() if values.is_floating_point() else values).numpy()
