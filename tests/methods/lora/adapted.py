"""Small float64 networks with PEFT's own adapter layers, and problems on them."""

from dataclasses import replace

import peft
import torch
from torch import nn

from calibrant.core.likelihood import likelihood_of
from calibrant.core.task import Task
from calibrant.models import TensorInputs, open_model
from calibrant.sources.classifier import Classifier
from tests.methods.problems import draw_targets, normal, problem_of, seeded

RANK, SCALE, SIZE = 2, 1.5, 5


class Tokens(nn.Module):
    """One layer, whose outputs at all positions are the logits."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(SIZE, 3)

    def forward(self, x):
        return self.first(x).flatten(1)


class Pooled(nn.Module):
    """`second` is registered before `first`, and runs after it."""

    def __init__(self, width=3):
        super().__init__()
        self.below, self.second, self.first = nn.Linear(SIZE, SIZE), nn.Linear(4, 6), nn.Linear(SIZE, 4)
        self.dropout, self.head = nn.Dropout(0.5), nn.Linear(6, width)

    def forward(self, x):
        states = self.second(self.first(self.below(x)).tanh()).tanh()
        return self.head(self.dropout(states.mean(1)))


def adapted(kind, *sizes, config=None, **settings):
    """`kind` with an adapter on `first` and any `second`, and all weights standard normal."""
    with torch.random.fork_rng(devices=[]):
        config = config or peft.LoraConfig(
            r=RANK, lora_alpha=RANK * SCALE, target_modules=["first", "second"], **settings
        )
        module, generator = (
            peft.get_peft_model(kind(*sizes), config).get_base_model().double().eval(),
            seeded(5),
        )
    for weight in [*module.parameters(), *module.buffers()]:
        weight.data = normal(generator, *weight.shape)
    if kind is Pooled:  # so that the answers vary
        module.head.bias.data -= module(tokens(50)).mean(0).detach()
    return module


def matrices(layer):
    return layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data


def tokens(rows, positions=2, seed=0):
    return normal(seeded(seed), rows, positions, SIZE)


def encoded(module, x, kind="multiclass"):
    """The rows, and the runner."""
    model = open_model(module, layers=[])
    rows = model.encode(TensorInputs({"0": x}), cache=False).encoded
    return rows, Classifier(task=Task(kind, tuple(map(str, range(rows.logits.shape[1])))), models=(model,))


def problem_on(module, kind="multiclass", rows=100, positions=2, train=True):
    """The model is overconfident: its labels come from a third of its logits."""
    both, runner = encoded(module, tokens(2 * rows, positions), kind)
    likelihood = likelihood_of(runner.task)
    both = replace(both, targets=draw_targets(likelihood, both.logits / 3, seeded(1)))
    first, second = both.take(slice(rows)), both.take(slice(rows, None))
    if not train:
        return problem_of(likelihood, second, runner=runner)
    return problem_of(likelihood.fitted(first.logits, first.y), second, train=first, runner=runner)


def covariance_errors(deviations, expected):
    """How far the second moments of independent draws, (draws, size), are from `expected`, in standard errors."""
    products = deviations[:, :, None] * deviations[:, None]
    return ((products.mean(0) - expected) / (products.std(0) / len(deviations) ** 0.5 + 1e-12)).abs()
