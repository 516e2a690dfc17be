"""Seeded predictions whose true calibration is known."""

import torch

from calibrant.core.likelihood import likelihood_of
from calibrant.core.prediction import Prediction
from calibrant.core.task import Task


def task_of(kind, labels=4):
    return Task(kind, tuple(f"c{i}" for i in range(2 if kind == "binary" else labels)))


def stating(probs):
    probs = torch.as_tensor(probs, dtype=torch.float64)
    return Prediction(probs, torch.zeros(len(probs)))


def sample(kind, rows=300, labels=4, seed=0, sharpness=1.0):
    """A task, a prediction that is calibrated at sharpness 1, and targets."""
    task, generator = task_of(kind, labels), torch.Generator().manual_seed(seed)
    likelihood = likelihood_of(task)
    logits = 2 * torch.randn(rows, task.width, generator=generator, dtype=torch.float64)
    if kind == "regression":
        variance = 0.2 + 2 * torch.rand(logits.shape, generator=generator, dtype=torch.float64)
        targets = torch.normal(logits, variance.sqrt(), generator=generator)
        return task, Prediction(logits, variance.sum(1), variance=variance / sharpness), targets
    if kind == "multiclass":
        targets = torch.multinomial(likelihood.link(logits), 1, generator=generator)[:, 0]
    else:
        targets = torch.bernoulli(likelihood.link(logits), generator=generator).float()
    return task, likelihood.point(logits, sharpness), targets


def values(scores):
    return {key: estimate["value"] for key, estimate in scores.estimates.items()}
