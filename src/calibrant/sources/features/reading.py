"""Read the files of `fuse`, and turn their rows into features, with or without a model."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from calibrant.core.encoded import Progress, no_progress
from calibrant.core.errors import InputError
from calibrant.core.settings import check_choice, check_count, check_number
from calibrant.core.task import Task
from calibrant.data import Columns, Table, read_label_names, read_table
from calibrant.data.cells import as_name, as_text, fold, listed
from calibrant.data.columns import free_columns, named_columns
from calibrant.data.discover import discover_task
from calibrant.data.features import feature_columns, label_column, read_features
from calibrant.data.labels import locate_labels, no_labels
from calibrant.data.names import is_id_name
from calibrant.data.vocabulary import Vocabulary
from calibrant.methods.fusion.fitting import METHODS
from calibrant.models import Model, TensorInputs, is_tensor_data
from calibrant.sources.encoding import Cost, Encoder
from calibrant.sources.features.items import NumberSplit
from calibrant.sources.reading import Arrays, Labels, Reader, Split

log = logging.getLogger("calibrant")


@dataclass(frozen=True, kw_only=True)
class FuseRequest:
    """The arguments of `fuse`, as the user gave them."""

    model: Any
    gold: Any
    cheap: Any
    test: Any
    select: str
    gold_cost: float
    cheap_cost: float
    budget: float | None
    features: str | Sequence[str] | None
    labels: Any
    columns: Columns
    max_length: int | None
    tokenizer: Any
    trust_remote_code: bool
    device: str | None
    seed: int
    dtype: str | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        check_count("seed", self.seed, least=0)
        object.__setattr__(self, "seed", int(self.seed))
        check_choice("method", self.select, METHODS)
        check_number("gold_cost", self.gold_cost)
        check_number("cheap_cost", self.cheap_cost)
        check_number("budget", self.budget, optional=True)
        if self.budget is not None and self.budget < min(self.gold_cost, self.cheap_cost):
            raise InputError(
                f"A budget of {self.budget:g} buys no label. Give it in the units of the two costs."
            )
        if self.gold is None or self.cheap is None:
            raise InputError("fuse needs both gold and cheap rows. Give each as a file or a table.")
        if self.model is not None and self.features is not None:
            raise InputError("--features names columns to use in place of a model. Leave out one of the two.")
        if self.model is None and (self.columns.text or self.columns.text_pair or self.max_length):
            raise InputError(
                "Texts need a MODEL to encode them. Give one, or leave out the options for texts."
            )


@dataclass(frozen=True)
class Featuriser:
    """Features come from `model`, or are the table columns `names`. `prefer` holds the gold file's columns."""

    task: Task
    model: Model | None
    names: tuple[str, ...] = ()
    prefer: Columns = field(default_factory=Columns)

    def read(self, opened: Table | Arrays, name: str, columns: Columns, labels: Labels) -> Split:
        if self.model is not None:
            return Reader(self.model, None, columns, self.prefer).read(opened, name, self.task, labels)
        if columns.text or columns.text_pair:
            raise InputError(
                "This predictor reads columns of numbers, not texts. Leave out the text columns."
            )
        assert isinstance(opened, Table)
        rows, values = read_features(
            opened, self.names, self.task, columns, labels=labels, prefer=self.prefer
        )
        named = [column for column in opened.names if is_id_name(column) or column == rows.columns.group]
        keys = {
            fold(column): list(map(as_name, opened.cells(column))) for column in named if labels != "none"
        }
        return NumberSplit(name, rows, TensorInputs({"0": torch.from_numpy(values)}), values, keys)

    def features(
        self, split: Split, *, cache: bool = True, progress: Progress = no_progress
    ) -> tuple[Tensor, Cost]:
        """(rows, size), and what the model's pass cost."""
        assert split.inputs is not None
        if self.model is None:
            assert isinstance(split.inputs, TensorInputs)
            return torch.as_tensor(split.inputs.columns["0"]), Cost()
        found = self.model.encode(split.inputs, layers=(), cache=cache, progress=progress, what=split.name)
        encoded, cost = found.encoded, Cost(found.truncated, found.computed, found.seconds)
        return encoded.logits if encoded.features is None else encoded.features, cost

    def truncation_warning(self, name: str, count: int) -> list[str]:
        return [] if self.model is None else Encoder(self.task, (self.model,)).truncation_warning(name, count)


def open_rows(
    source: Any, name: str, labels: Labels, *, has_model: bool, names: Sequence[str] = ()
) -> Table | Arrays:
    """With no model, an array or (array, labels) is a table whose columns are `names`, or are numbered."""
    if has_model or not is_tensor_data(source):
        return Reader().open(source, name, labels)
    opened = Reader().open(source, name, labels)
    assert isinstance(opened, Arrays) and isinstance(opened.inputs, TensorInputs)
    values, *others = opened.inputs.columns.values()
    if (
        others
        or not isinstance(values, Tensor)
        or values.ndim != 2
        or (names and values.shape[1] != len(names))
    ):
        raise InputError(
            f"With no model, the {name} rows must be one array of shape (rows, {len(names) or 'features'})."
        )
    frame = pd.DataFrame(values.double().numpy(), columns=list(names or map(str, range(values.shape[1]))))
    return read_table(frame if opened.labels is None else frame.assign(label=opened.labels.tolist()), name)


def read_splits(request: FuseRequest) -> tuple[Featuriser, dict[str, Split], list[str]]:
    """Gold, cheap and any test rows, all checked, and the warnings that are about no one of them."""
    has_model, columns = request.model is not None, request.columns
    opener = partial(open_rows, labels="required", has_model=has_model)
    opened = {"gold": opener(request.gold, "gold")}
    label_of = {"gold": columns.label, "cheap": columns.label}
    names: tuple[str, ...] = ()
    warnings: list[str] = []
    model = None
    if has_model:
        opened["cheap"] = opener(request.cheap, "cheap")
    else:
        gold = opened["gold"]
        assert isinstance(gold, Table)
        if (label := label_column(gold, columns, _asked(gold, request), None)) is None:
            raise no_labels(gold)
        cheap = opened["cheap"] = opener(
            request.cheap, "cheap", names=[name for name in gold.names if name != label]
        )
        assert isinstance(cheap, Table)
        if not (names := _asked(gold, request)):
            names, warnings = feature_columns(gold, cheap, replace(columns, label=label))
        if label in names:
            raise InputError(f"{label!r} holds the labels, so it cannot be a feature. Change --features.")
        label_of = {"gold": label, "cheap": label_column(cheap, columns, names, label)}
    if request.test is not None:
        opened["test"] = opener(request.test, "test", names=names)
    task, doubts = _find_task(opened, label_of, request)
    if has_model:
        from calibrant.models.embedding import open_embedder  # It imports transformers, which tables spare.

        model = open_embedder(
            request.model,
            device=request.device,
            dtype=request.dtype,
            revision=request.revision,
            max_length=request.max_length,
            tokenizer=request.tokenizer,
            trust_remote_code=request.trust_remote_code,
        )
    featuriser, splits = Featuriser(task, model, names), {}
    for name, rows in opened.items():
        splits[name] = featuriser.read(rows, name, columns, "required")
        featuriser = replace(featuriser, prefer=splits["gold"].rows.columns)
        log.info(splits[name].rows.note)
    return featuriser, splits, warnings + doubts


def _asked(gold: Table, request: FuseRequest) -> tuple[str, ...]:
    """The feature columns that the user named, as the table spells them."""
    asked = request.features.split(",") if isinstance(request.features, str) else request.features
    return tuple(
        dict.fromkeys(
            gold.require(str(name).strip(), "--features") for name in ([] if asked is None else asked)
        )
    )


def _find_task(
    opened: dict[str, Table | Arrays], label_of: dict[str, str | None], request: FuseRequest
) -> tuple[Task, list[str]]:
    """The classes are the user's, or the gold file's with any more that the cheap file has."""
    if request.labels is not None:
        labels = read_label_names(request.labels)
        if len(labels) < 2:
            raise InputError(f"--labels names only {labels[0]!r}. Name every class.")
        return Task("binary" if len(labels) == 2 else "multiclass", labels), []

    gold, cheap = (_as_table(opened[name], name) for name in ("gold", "cheap"))
    task = discover_task(gold, replace(request.columns, label=label_of["gold"]), names=None, declared=None)
    if task.kind not in ("binary", "multiclass"):
        raise InputError(
            f"The gold labels are those of a {task.kind} task, but fuse needs one class for each row. "
            "Check --label-column, or name the classes with --labels."
        )
    if not (extra := _more_classes(cheap, replace(request.columns, label=label_of["cheap"]), task)):
        return task, []
    return Task("multiclass", (*task.labels, *extra)), [
        f"Only cheap rows have the labels {listed(extra, 6)}. They are kept as classes, but no gold row can "
        "check them. If they mean that no label was found, remove those rows."
    ]


def _as_table(rows: Table | Arrays, name: str) -> Table:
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
