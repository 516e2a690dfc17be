"""The cases behind fixtures/format-1.

Commit 789299e wrote them. Never rewrite a released fixture.
"""

from pathlib import Path

import torch
from torch import nn

import calibrant

FIXTURES = Path(__file__).parent / "fixtures"
WIDTHS = {"binary": 2, "multiclass": 3, "multilabel": 2, "regression": 1}
FEW = {"draws": 4}
CASES = {
    "stack": ("multiclass", calibrant.Stack(bank_size=20), {"min_accuracy": 0.6, "set_coverage": 0.8}),
    "stack-regression": ("regression", calibrant.Stack(bank_size=20), {"set_coverage": 0.8}),
    "laplace-full": ("multiclass", calibrant.Laplace(), {"detector": "energy"}),
    "laplace-kronecker": (
        "multiclass",
        calibrant.Laplace(curvature="kronecker"),
        {"detector": "max-softmax"},
    ),
    "laplace-blocks": (
        "multilabel",
        calibrant.Laplace(),
        {"set_coverage": 0.8, "detector": "mahalanobis-mahalanobis"},
    ),
    "variational": ("binary", calibrant.Variational(), {"detector": "irw-irw"}),
    "sghmc": ("regression", calibrant.SGHMC(**FEW), {"detector": "cosine-cosine"}),
    "beta": ("binary", calibrant.Beta(), {"min_accuracy": 0.7, "detector": "cosine-max"}),
    "matrix": ("multiclass", calibrant.Matrix(), {"detector": "none"}),
    "mc-temperature": ("multiclass", calibrant.MCTemperature(), {"detector": "none"}),
    "mc-dropout-full": ("binary", calibrant.MCDropoutFull(**FEW), {"detector": "none"}),
    "deep-ensemble": ("binary", calibrant.DeepEnsemble(), {"detector": "none"}),
}


def numbers(count, seed):
    """Multiples of 1/64 in (−1, 1), from integer arithmetic, so that every platform gets the same weights."""
    index = torch.arange(count) + 1000 * seed
    return ((index * index * 7919 + index * 104729) % 8191 % 127 - 63) / 64


def network(task, seed=0):
    blocks = [nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.2)]
    module = nn.Sequential(*blocks, nn.Linear(4, WIDTHS[task]))
    for place, weights in enumerate(module.parameters(), 10 * seed):
        weights.data = numbers(weights.numel(), place).view_as(weights)
    return module


def rows(task, count, seed):
    x = numbers(3 * count, seed).view(count, 3)
    noisy = x + numbers(3 * count, seed + 50).view(count, 3) / 2
    targets = {
        "multiclass": noisy.argmax(1),
        "multilabel": (noisy[:, :2] > 0).float(),
        "regression": noisy.sum(1),
    }
    return x, targets.get(task, (noisy[:, 0] * noisy[:, 1] > 0).long())


def members(name):
    return [network(CASES[name][0], 1)] if name == "deep-ensemble" else None
