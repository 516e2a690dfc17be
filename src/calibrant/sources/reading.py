"""Turn what a user passes for a split into checked rows, whether it is a table, tensors or scores."""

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
from calibrant.data.arrays import labelled_rows
from calibrant.data.first_row import Expected
from calibrant.data.outputs import choose_outputs
from calibrant.data.sources import class_names
from calibrant.models import Model, TextInputs, is_tensor_data, tensor_rows

Labels = Literal["required", "optional", "none"]
_COLUMNS = (list, np.ndarray, torch.Tensor, pd.Series, pd.Index, pd.api.extensions.ExtensionArray, range)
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
        """Equal for duplicate rows."""
        if self.inputs is not None:
            return self.inputs.ids()
        assert self.rows.scored is not None
        return self.rows.scored.ids


@dataclass(frozen=True)
class Arrays:
    """Data that came as tensors or arrays, with its labels not yet checked."""

    name: str
    inputs: Inputs | None
    scores: np.ndarray | None
    labels: Any
    classes: Sequence[str] = ()
    """The names behind the labels, if they were a `ClassLabel`."""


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

    def open(self, source: Any, name: str, labels: Labels, known: Sequence[str] = ()) -> Table | Arrays:
        """`known` are the names of labels, which help to tell a header from a first row."""
        if isinstance(source, Table):
            return source
        source = _joined(source, name, has_texts=self.scores is None)
        if not self.holds_arrays(source):
            roles = (self.columns, self.prefer or Columns())
            names = [n for c in roles for n in (c.text, c.text_pair, c.label, c.group, *c.scores)]
            return tables.read_table(source, name, Expected(names, known, labels == "required"))
        if self.scores is None:
            inputs, targets = tensor_rows(source, name, labelled=True if labels == "required" else None)
            classes = class_names(source)
            return Arrays(name, inputs, None, targets, classes.get("labels") or classes.get("label", ()))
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
            assert self.scores is not None
            found = choose_outputs(opened, self.columns, self.scores, names)
            rest = replace(opened, frame=opened.frame.drop(columns=list(found.columns)))
            columns = replace(self.columns, scores=())
            return tables.infer_task(
                rest, columns, outputs=found.count, names=found.labels, declared=declared
            )
        if isinstance(opened, Arrays):
            return tables.infer_array_task(opened.labels, outputs=outputs, names=names, declared=declared)
        return tables.infer_task(opened, self.columns, outputs=outputs, names=names, declared=declared)

    def settled(self, opened: Table | Arrays, names: Sequence[str] | None) -> "Reader":
        """A reader that takes the columns of scores that `find_task` found, in the order of its labels."""
        if self.scores is None or isinstance(opened, Arrays):
            return self
        return replace(
            self, prefer=Columns(scores=choose_outputs(opened, self.columns, self.scores, names).columns)
        )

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
        if label_map is not None or self.columns.group is not None or self.columns.scores:
            raise InputError(
                f"The {name} split is tensors or arrays, but label_map, group_column and score_columns work only on "
                "tables. Leave them out, or give a DataFrame."
            )
        given = None if labels == "none" else opened.labels
        if opened.inputs is None:
            assert opened.scores is not None and self.scores is not None
            return Split(
                name, tables.array_rows(opened.scores, given, task, self.scores, name, self.prefer), None
            )
        rows = Rows() if given is None else labelled_rows(given, task, name, self.prefer, opened.classes)
        return Split(
            name, replace(rows, note=f"{name}: {len(opened.inputs):,} rows of tensors"), opened.inputs
        )

    def split(
        self, source: Any, name: str, task: Task, labels: Labels, label_map: LabelMap | None = None
    ) -> Split:
        return self.read(self.open(source, name, labels, task.labels), name, task, labels, label_map)


def check_takes_text(model: Model | None, table: str) -> None:
    if model is not None and not model.takes_text:
        raise InputError(
            f"{table} is a table, but {model.name} takes tensors. From Python, pass (inputs, labels) "
            "or a DataLoader."
        )


def with_labels_beside(source: Any, columns: Columns, *, has_texts: bool) -> Any:
    """A labelled pair to predict on, as one table. It is two rows only if a column is named by its position."""
    by_position = columns.text is not None and columns.text.isdigit()
    return source if by_position else _joined(source, "input", has_texts=has_texts)


def _is_column(part: Any) -> bool:
    """A tuple of two is likelier a row."""
    return isinstance(part, _COLUMNS) or (isinstance(part, tuple) and len(part) > 2)


def _joined(source: Any, name: str, *, has_texts: bool) -> Any:
    """(DataFrame, labels) or (texts, labels) as one table. Anything else stays as it is."""
    if not (isinstance(source, tuple) and len(source) == 2 and _is_column(source[1])):
        return source
    first, labels = source
    if (
        has_texts
        and isinstance(first, (*_COLUMNS, tuple))
        and len(first)
        and isinstance(next(iter(first)), str)
    ):
        first = pd.DataFrame({"text": list(first)})
    if not isinstance(first, pd.DataFrame):
        return source
    if len(first) != len(labels):
        raise InputError(f"The {name} split has {len(first):,} rows but {len(labels):,} labels.")
    return first.assign(label=labels.tolist() if hasattr(labels, "tolist") else list(labels))


def _plain(values: Any) -> Any:
    if not isinstance(values, torch.Tensor):
        return values
    values = values.detach().cpu()
    return (values.double() if values.is_floating_point() else values).numpy()
