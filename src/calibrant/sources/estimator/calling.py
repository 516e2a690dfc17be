"""Ask an estimator or a function for its scores, and take them in whatever form they come."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn

from calibrant.core.errors import InputError
from calibrant.core.records import Record
from calibrant.data.cells import as_name, listed, shown
from calibrant.data.targets.vocabulary import Vocabulary
from calibrant.sources.estimator.class_scores import ClassScores

METHODS = ("predict_proba", "decision_function", "predict", "__call__")


def is_estimator(model: Any) -> bool:
    is_other = isinstance(model, nn.Module | type) or type(model).__module__.startswith(
        ("transformers.", "calibrant.serving.")
    )
    return not is_other and any(callable(getattr(model, method, None)) for method in METHODS)


def count_rows(rows: Any) -> int:
    return rows.shape[0] if hasattr(rows, "shape") else len(rows)


class Callee:
    """An estimator or a function, as a predictor refers to it. `Probes` stand in for a fingerprint of weights."""

    source = dtype = max_length = tokenizer_fingerprint = None
    fingerprint = ""

    def __init__(self, model: Any) -> None:
        self.model, self.name = model, getattr(model, "__name__", type(model).__name__)

    @property
    def classes(self) -> tuple[str, ...] | None:
        classes = getattr(self.model, "classes_", None)
        return (
            None
            if classes is None or np.ndim(classes[0])
            else tuple(map(as_name, np.asarray(classes).tolist()))
        )

    @property
    def is_regressor(self) -> bool:
        if hasattr(self.model, "_estimator_type") or not hasattr(self.model, "__sklearn_tags__"):
            return getattr(self.model, "_estimator_type", None) == "regressor"
        return self.model.__sklearn_tags__().estimator_type == "regressor"

    def run(self, call: Callable[[Any], Any], rows: Any) -> Any:
        """`call` gets a copy, which it may change."""
        try:
            return call(rows.copy())
        except (InputError, MemoryError):
            raise
        except Exception as error:  # It is the user's own code.
            reason = (str(error).strip() or "no reason").splitlines()[0].rstrip(".")
            raise InputError(
                f"{self.name} failed on {_described(rows)}: {type(error).__name__}: {reason}. Check that it is "
                "fitted, and takes such rows."
            ) from error

    def outputs(self, method: str, rows: Any) -> pd.DataFrame:
        """A row for each row. The columns are numbered, unless the model names them."""
        if not callable(call := getattr(self.model, method, None)):
            raise InputError(
                f"{self.name} has no {method}. Pass the estimator or function that was calibrated."
            )
        given, count = self.run(call, rows), count_rows(rows)
        if isinstance(given, Tensor):
            given = given.detach().cpu().double().numpy()
        elif method == "predict_proba" and isinstance(given, list) and given and np.ndim(given[0]) == 2:
            given = self._positives(given)
        try:
            frame = pd.DataFrame(given.toarray() if hasattr(given, "toarray") else given)
        except (TypeError, ValueError):
            frame = pd.DataFrame()
        if len(frame) != count or frame.empty:
            raise InputError(
                f"{self.name} gave {shown(given)} for {_described(rows)}. It must give a score, or a row of "
                "scores, for each row. If it takes a list of texts, pass text_column=."
            )
        is_named = isinstance(given, pd.DataFrame) or (
            isinstance(given, list) and isinstance(given[0], Mapping)
        )
        return frame if is_named else frame.set_axis(range(frame.shape[1]), axis=1)

    def _positives(self, parts: list[np.ndarray]) -> np.ndarray:
        """scikit-learn gives an array for each label, with one column if that label never varied."""
        classes = getattr(self.model, "classes_", [[0, 1]] * len(parts))
        if any(not set(np.asarray(one).tolist()) <= {0, 1} for one in classes):
            raise InputError(
                f"{self.name} has several outputs that are not all 0 or 1. Calibrate each in turn, with a "
                "function that gives its scores."
            )
        return np.stack([part @ np.asarray(one, float) for part, one in zip(parts, classes, strict=True)], 1)

    def save(self, folder: Path) -> None:
        raise InputError(
            f"{self.name} could only be saved as a pickle. Save without the model, and pass it as model= to load."
        )


@dataclass(frozen=True)
class Call(Record, tag="estimator-call"):
    """How to get scores: by `method`, whose outputs may be named `columns`.

    `layout` is that of a classifier's decision values. With `answers`, the output is one of those labels.
    """

    method: str
    layout: str | None = None
    columns: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()

    def __call__(self, callee: Callee, rows: Any) -> np.ndarray:
        """(rows, outputs)."""
        if self.method not in METHODS:
            raise InputError(f"The predictor asks for the method {self.method!r}. Fit it again.")
        if self.layout is not None:
            return callee.run(
                ClassScores(callee.model, "pairs" if self.layout == "pairs" else "classes"), rows
            )
        outputs = callee.outputs(self.method, rows)
        if self.answers:
            return self._one_hot(callee, outputs.iloc[:, 0].tolist())
        if self.columns:
            outputs = outputs.set_axis(list(map(as_name, outputs.columns)), axis=1)
            if set(outputs.columns) != set(self.columns):
                raise InputError(
                    f"{callee.name} gave scores for {listed(list(outputs.columns))}, but before for "
                    f"{listed(self.columns)}. It must give the same for every row."
                )
            outputs = outputs[list(self.columns)]
        try:
            return np.array(outputs.to_numpy(np.float64, na_value=np.nan), order="C")
        except (TypeError, ValueError) as error:
            raise InputError(f"{callee.name} must give numbers: {error}.") from error

    def _one_hot(self, callee: Callee, given: list[Any]) -> np.ndarray:
        vocabulary, names = Vocabulary(self.answers), list(map(as_name, given))
        places = {name: vocabulary.by_name(name) for name in set(names)}
        places = {name: vocabulary.by_truth(name) if at is None else at for name, at in places.items()}
        for name in (name for name, at in places.items() if at is None):
            raise InputError(
                f"{callee.name} answered {shown(name)}, which is none of {listed(self.answers)}. List every label "
                "with labels=."
            )
        return np.eye(len(self.answers))[np.array([places[name] for name in names])]


def _described(rows: Any) -> str:
    if isinstance(rows, pd.DataFrame):
        return (
            f"a DataFrame of {len(rows):,} rows, with the columns {listed(list(map(str, rows.columns)), 6)}"
        )
    return f"a list of {len(rows):,} texts" if isinstance(rows, list) else f"an array of shape {rows.shape}"
