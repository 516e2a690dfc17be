"""Predictions as the columns that users see."""

from itertools import compress
from typing import Any

import pandas as pd
from torch import Tensor

from calibrant.core.prediction import Prediction
from calibrant.core.task import Task
from calibrant.decisions import Decisions


def label_names(task: Task, answers: Tensor) -> list[Any]:
    """A name for each row, or a list of names for a multi-label task."""
    if task.kind == "multilabel":
        return _members(task, answers > 0.5)
    return [task.labels[index] for index in answers.reshape(-1).long().tolist()]


def _members(task: Task, chosen: Tensor) -> list[list[str]]:
    return [list(compress(task.labels, row)) for row in chosen.tolist()]


def prediction_frame(task: Task, prediction: Prediction, decisions: Decisions) -> pd.DataFrame:
    columns: dict[str, Any] = {}
    if prediction.variance is not None:
        parts = {"prediction": prediction.mean, "std": prediction.variance.sqrt()}
        for key, values in (parts | {"low": decisions.low, "high": decisions.high}).items():
            if values is not None:
                names = [key] if task.width == 1 else [f"{key}_{label}" for label in task.labels]
                columns |= dict(zip(names, values.T, strict=True))
    else:
        probs = list(prediction.mean.T)
        probs = [1 - probs[0], probs[0]] if task.kind == "binary" else probs
        columns = {"prediction": label_names(task, decisions.predicted), "confidence": decisions.confidence}
        columns |= {f"p_{label}": column for label, column in zip(task.labels, probs, strict=True)}
        columns["entropy"] = prediction.total
    columns |= {
        "epistemic": prediction.epistemic,
        "abstain": decisions.abstain,
        "set": None if decisions.sets is None else _members(task, decisions.sets),
        "ood_score": decisions.ood_score,
        "ood": decisions.ood,
    }
    present = {name: values for name, values in columns.items() if values is not None}
    return pd.DataFrame({name: v.numpy() if isinstance(v, Tensor) else v for name, v in present.items()})


def beside(given: pd.DataFrame, added: pd.DataFrame) -> pd.DataFrame:
    """The input's columns and then the new ones. A new name that is taken gets the prefix `calibrant_`."""
    taken, names = set(given.columns), []
    for name in added.columns:
        while name in taken:
            name = f"calibrant_{name}"
        taken.add(name)
        names.append(name)
    return pd.concat([given, added.set_axis(names, axis=1).set_axis(given.index)], axis=1)
