"""What every kind of saved predictor offers, and what those that classify or regress have in common."""

import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar

import pandas as pd
import torch
from torch import Tensor

from calibrant.core.encoded import Progress, no_progress
from calibrant.core.results import Results, header, strict
from calibrant.data import Columns, group_ids, stream_inputs
from calibrant.sources.encoding import Cost, Encoder
from calibrant.sources.frames import beside
from calibrant.sources.misreading import check_reading
from calibrant.sources.reading import Labels, Split, with_labels_beside
from calibrant.sources.references import save_with_models
from calibrant.storage.fuse import FusionPackage
from calibrant.storage.package import Package

log = logging.getLogger("calibrant")
Kept = TypeVar("Kept", bound=Package | FusionPackage)
Found = TypeVar("Found")


class Service(Protocol):
    """What the public `Predictor` needs from any kind of saved predictor."""

    @property
    def method(self) -> str: ...

    @property
    def task(self) -> str: ...

    @property
    def labels(self) -> tuple[str, ...]: ...

    def frames(self, data: Any, columns: Columns) -> Iterator[pd.DataFrame]:
        """The input's rows with their predictions, a chunk at a time."""

    def evaluate(self, data: Any, columns: Columns, label_map: Any, seed: int, progress: Progress) -> Results:
        """Test the rows for drift, and score the predictor on them if they have labels."""

    def save(self, path: str | os.PathLike[str], include_model: bool) -> None: ...


class TaskService(ABC, Generic[Kept, Found]):
    """The `Service` of a package with a `Task`. `Found` is what one pass over some rows gives."""

    def __init__(self, package: Kept, encoder: Encoder) -> None:
        self.package: Kept = package
        self.encoder = encoder

    @abstractmethod
    def _holds_arrays(self, data: Any) -> bool: ...

    @abstractmethod
    def _read(
        self, data: Any, name: str, columns: Columns, labels: Labels, label_map: Any = None
    ) -> Split: ...

    @abstractmethod
    def _pass(self, split: Split, *, cache: bool, progress: Progress) -> tuple[Found, Cost]: ...

    @abstractmethod
    def _stand_in(self) -> Found:
        """For one made-up row."""

    @abstractmethod
    def _frame(self, found: Found) -> pd.DataFrame: ...

    @abstractmethod
    def _assess(self, results: Results, split: Split, found: Found, groups: Tensor) -> None:
        """Add the methods, the drift, the verdict and any warnings to the results."""

    def _logits(self, found: Found) -> Tensor | None:
        """The model's own outputs, if they are scores of the task's labels."""
        return None

    @property
    def _input_columns(self) -> list[str | None]:
        return [self.package.columns.text, *self.package.columns.scores]

    @property
    def method(self) -> str:
        return self.package.method

    @property
    def task(self) -> str:
        return self.package.task.name

    @property
    def labels(self) -> tuple[str, ...]:
        return self.package.task.labels

    def frames(self, data: Any, columns: Columns) -> Iterator[pd.DataFrame]:
        if self._holds_arrays(data):
            split = self._read(data, "input", columns, "none")
            yield self._frame(self._pass(split, cache=False, progress=no_progress)[0])
            return
        data = with_labels_beside(data, columns, has_texts=self.encoder.model is not None)
        truncated, warned = 0, set[str]()
        usual = [columns.text, *columns.scores, *self._input_columns]
        for number, table in enumerate(stream_inputs(data, usual, labels=self.labels)):
            if not len(table):
                yield beside(table.frame, self._frame(self._stand_in())[:0])
                return
            split = self._read(table, "input", columns, "none")
            if number == 0:  # Later chunks are read as the first was.
                columns = split.rows.columns
                log.info(split.rows.note)
            for warning in split.rows.warnings:
                if warning not in warned:
                    log.warning(warning)
                    warned.add(warning)
            found, cost = self._pass(split, cache=False, progress=no_progress)
            truncated += cost.truncated
            yield beside(table.frame, self._frame(found))
        for warning in self.encoder.truncation_warning("input", truncated):
            log.warning(warning)

    def evaluate(self, data: Any, columns: Columns, label_map: Any, seed: int, progress: Progress) -> Results:
        start, model = time.perf_counter(), self.encoder.model
        split = self._read(data, "test", columns, "optional", label_map)
        log.info(split.rows.note)
        found, cost = self._pass(split, cache=True, progress=progress)
        seconds, logits = time.perf_counter() - start, self._logits(found)
        doubts = (
            [] if logits is None else check_reading(self.package.task, split, logits, may_have_shifted=True)
        )
        about = {"role": "test", "rows": len(split), "truncated": cost.truncated, "read": split.rows.note}
        results: Results = header("evaluate", seed) | {
            "task": self.task,
            "labels": self.labels,
            "model": None if model is None else model.name,
            "selected": self.method,
            "splits": {"test": about},
        }
        self._assess(results, split, found, torch.from_numpy(group_ids(split.ids(), split.rows.groups)))
        results["warnings"].extend(
            [*split.rows.warnings, *self.encoder.truncation_warning("test", cost.truncated)]
        )
        results["warnings"][:0] = doubts
        results["seconds"] = {"encode": seconds, "fit": 0.0, "total": time.perf_counter() - start}
        return strict(results)

    def save(self, path: str | os.PathLike[str], include_model: bool) -> None:
        save_with_models(
            path, self.encoder.models, include_model, lambda models: replace(self.package, models=models)
        )
