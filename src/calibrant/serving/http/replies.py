"""A row's columns as the list of labels and scores that clients expect."""

import math
from operator import itemgetter
from typing import Any

from pydantic import BaseModel, ConfigDict

from calibrant.core.task import Task
from calibrant.serving.http.answering import Units

_LEAST = 1e-300


class Entry(BaseModel):
    """One label. The first of a row also has the other columns of `predict`, such as `abstain` and `ood`."""

    model_config = ConfigDict(extra="allow")

    label: str
    score: float


def entries(task: Task, units: Units, *, raw: bool = False) -> list[dict[str, Any]]:
    """The predicted labels first, and then the rest by score. A proposal, such as an answer, is its own label."""
    if task.judged:
        return [
            unit | {"label": unit["prediction"], "score": _score(task, unit["confidence"], raw=raw)}
            for unit in units
        ]
    rest = dict(units[0])
    if task.kind == "regression":
        names = ["prediction"] if len(task.labels) == 1 else [f"prediction_{name}" for name in task.labels]
        found = [
            {"label": label, "score": rest[name]} for label, name in zip(task.labels, names, strict=True)
        ]
    else:
        chosen = rest["prediction"] if isinstance(rest["prediction"], list) else [rest["prediction"]]
        found = [
            {"label": name, "score": _score(task, rest.pop(f"p_{name}"), raw=raw)} for name in task.labels
        ]
        found.sort(key=itemgetter("score"), reverse=True)
        found.sort(key=lambda entry: entry["label"] not in chosen)
    return [found[0] | rest, *found[1:]]


def squashing(task: Task) -> str:
    """The function that turns raw scores into probabilities."""
    if task.kind == "regression":
        return "none"
    return "sigmoid" if task.judged or task.kind == "multilabel" else "softmax"


def _score(task: Task, probability: float, *, raw: bool) -> float:
    if not raw:
        return probability
    against = 1 - probability if squashing(task) == "sigmoid" else 1.0
    return math.log(max(probability, _LEAST) / max(against, _LEAST))
