"""Synthetic data whose truth is known."""

import torch

from calibrant.core.encoded import Encoded
from calibrant.core.likelihood import likelihood_of
from calibrant.core.task import Task
from calibrant.decisions import Targets, fit_policy

TASKS = {
    "multiclass": Task("multiclass", tuple("abcd")),
    "binary": Task("binary", ("no", "yes")),
    "multilabel": Task("multilabel", tuple("abcd")),
    "regression": Task("regression", ("x", "y")),
}
SIZE = 12


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def sample(task, rows, seed, *, shift=0.0, sharpness=6.0):
    """Calibrated logits, and three Gaussian layers of which `shift` moves the middle one."""
    generator = seeded(seed)
    logits = sharpness * torch.randn(rows, task.width, generator=generator)
    if task.kind == "multiclass":
        targets = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    elif task.kind == "regression":
        targets = logits + torch.randn(logits.shape, generator=generator)
    else:
        targets = torch.bernoulli(logits.sigmoid(), generator=generator)
    layers = {name: torch.randn(rows, SIZE, generator=generator) for name in "123"}
    layers["2"] += shift
    return Encoded(logits, layers["3"], layers, targets=targets)


def scored(task, rows):
    return rows, likelihood_of(task).point(rows.logits)


def policy_for(task, val, holdout=None, detector=None, seed=0, **targets):
    return fit_policy(
        task,
        Targets(**targets),
        detector=detector,
        val=val,
        val_prediction=scored(task, val)[1],
        holdout=holdout,
        holdout_prediction=None if holdout is None else scored(task, holdout)[1],
        seed=seed,
    )


def binomial_slack(rate, draws):
    """Three standard errors of a share."""
    return 3 * (rate * (1 - rate) / draws) ** 0.5
