"""Predictions as the columns that users see."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import pandas as pd
from torch import Tensor

from calibrant.core.prediction import Prediction
from calibrant.core.task import Task


def label_names(task: Task, answers: Tensor) -> list[Any]:
    """A name for each row, or a list of names for a multi-label task."""
    if task.kind == "multilabel":
        return _members(task, answers > 0.5)
    return [task.labels[index] for index in answers.reshape(-1).long().tolist()]


def _members(task: Task, chosen: Tensor) -> list[list[str]]:
    return [list(compress(task.labels, row)) for row in chosen.tolist()]


def prediction_frame(task: Task, prediction: Prediction, decisions: Mapping[str, Tensor]) -> pd.DataFrame:
    """`decisions` are those of `Policy.apply`. A wide one is a regression's value for each output, or a label set."""
    columns: dict[str, Any] = {}
    wide = {name: values for name, values in decisions.items() if values.ndim == 2 and name != "prediction"}
    if prediction.variance is not None:
        for key, values in {"prediction": prediction.mean, "std": prediction.variance.sqrt(), **wide}.items():
            names = [key] if task.width == 1 else [f"{key}_{label}" for label in task.labels]
            columns |= dict(zip(names, values.T, strict=True))
        rest: dict[str, Any] = {name: values for name, values in decisions.items() if values.ndim == 1}
    else:
        probs = list(prediction.mean.T)
        probs = [1 - probs[0], probs[0]] if task.kind == "binary" else probs
        rest = {**decisions, **{name: _members(task, chosen) for name, chosen in wide.items()}}
        columns = {
            "prediction": label_names(task, rest.pop("prediction")),
            "confidence": rest.pop("confidence"),
        }
        columns |= {f"p_{label}": column for label, column in zip(task.labels, probs, strict=True)}
        columns["entropy"] = prediction.total
    if prediction.epistemic is not None:
        columns["epistemic"] = prediction.epistemic
    return pd.DataFrame(
        {name: v.numpy() if isinstance(v, Tensor) else v for name, v in (columns | rest).items()}
    )


def beside(given: pd.DataFrame, added: pd.DataFrame) -> pd.DataFrame:
    """The input's columns and then the new ones. A new name that is taken gets the prefix `calibrant_`."""
    taken, names = set(given.columns), []
    for name in added.columns:
        while name in taken:
            name = f"calibrant_{name}"
        taken.add(name)
        names.append(name)
    return pd.concat([given, added.set_axis(names, axis=1).set_axis(given.index)], axis=1)
