"""A decision threshold for each label of a multi-label task."""

import torch
from torch import Tensor

from calibrant.core.errors import unknown_name
from calibrant.core.prediction import Prediction
from calibrant.core.task import Task

_UNTUNED = 0.5


def fit_thresholds(task: Task, prediction: Prediction, targets: Tensor, rule: str) -> Tensor | None:
    """(labels,) thresholds on the probabilities, or None unless the task is multi-label and has a rule.

    A label with no positive row keeps 0.5. Tied probabilities are never separated.
    """
    if rule not in RULES:
        raise unknown_name("threshold rule", rule, RULES)
    if task.kind != "multilabel" or rule == "none":
        return None
    thresholds = torch.full((task.width,), _UNTUNED, dtype=torch.float64)
    for label, (probs, positive) in enumerate(zip(prediction.mean.T, targets.T > 0.5, strict=True)):
        if positive.any():
            thresholds[label] = _threshold(probs, positive, rule)
    return thresholds


def _threshold(probs: Tensor, positive: Tensor, rule: str) -> Tensor:
    """The best cut under the rule, placed halfway to the next lower probability."""
    ranked, order = probs.double().sort(descending=True)
    values, counts = ranked.unique_consecutive(return_counts=True)
    chosen = counts.cumsum(0)
    hits = positive[order].cumsum(0)[chosen - 1].double()
    best = _SCORES[rule](hits, chosen, positive.sum()).argmax()
    return (values[best] + torch.cat([values, values.new_zeros(1)])[best + 1]) / 2


def _f1(hits: Tensor, chosen: Tensor, positives: Tensor) -> Tensor:
    return 2 * hits / (chosen + positives)


def _frequency(hits: Tensor, chosen: Tensor, positives: Tensor) -> Tensor:
    """Predict the label as often as it occurs."""
    return -(chosen - positives).abs()


_SCORES = {"f1": _f1, "frequency": _frequency}
RULES = (*_SCORES, "none")
