"""What a classifier answers, whether that is right, and how sure it is."""

import torch
from torch import Tensor
from torch.nn import functional as F

from calibrant.core.prediction import Prediction
from calibrant.core.task import Task


def predicted(task: Task, prediction: Prediction, thresholds: Tensor | None = None) -> Tensor:
    """Class indices, (rows,), for a multi-class task. Otherwise 0 or 1, (rows, width). Both are int64.

    A label is predicted when its probability is at least its threshold, which is 0.5 by default. A judged unit is
    the model's own proposal, so it always claims to be right.
    """
    if task.judged:
        return torch.ones_like(prediction.mean, dtype=torch.int64)
    if task.kind == "multiclass":
        return prediction.mean.argmax(-1)
    return (prediction.mean.double() >= (0.5 if thresholds is None else thresholds.double())).long()


def correct(task: Task, prediction: Prediction, targets: Tensor, thresholds: Tensor | None = None) -> Tensor:
    """Whether each row's predicted label, or whole label set, is the true one."""
    answers = predicted(task, prediction, thresholds)
    if task.kind == "multiclass":
        return answers == targets
    return (answers.bool() == (targets > 0.5)).all(-1)


def confidence(task: Task, prediction: Prediction, thresholds: Tensor | None = None) -> Tensor:
    """The probability that each row is `correct`. A label set's is the product over all labels."""
    probs = prediction.mean.double()
    if task.kind == "multiclass":
        return probs.amax(-1)
    return torch.where(predicted(task, prediction, thresholds).bool(), probs, 1 - probs).prod(-1)


def brier(task: Task, prediction: Prediction, targets: Tensor) -> Tensor:
    """Each row's squared error in the probabilities: summed over classes, or averaged over independent labels."""
    probs = prediction.mean.double()
    if task.kind == "multiclass":
        return (probs - F.one_hot(targets.long(), task.width)).square().sum(-1)
    return (probs - (targets > 0.5).double()).square().mean(-1)
