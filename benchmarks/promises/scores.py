"""The intervals of every metric and paired difference. The truth is the value on a very large sample."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import special

from calibrant.commands.audit_bias.circuits.effects import effect
from calibrant.core.likelihood import likelihood_of
from calibrant.core.prediction import Prediction
from calibrant.core.task import Task
from calibrant.metrics import Scorer
from calibrant.metrics.bootstrap import Bootstrap
from calibrant.metrics.precision import recall_at_precision
from calibrant.sources.answers import TASK as ANSWERS
from calibrant.training.hellaswag import describe_accuracy

from .cases import Case, misses, sampled

_POPULATION = 400_000
_RESAMPLES = 300  # The product takes 1,000.


@dataclass(frozen=True)
class World:
    """`units` of `size` rows: copies of one row, or rows that share their difficulty.

    One method is calibrated. The other is overconfident and noisy. Each class is e^`rarity` times rarer than the last.
    """

    kind: str
    units: int
    width: int = 3
    spread: float = 3.0
    rarity: float = 0.0
    size: int = 1
    copies: bool = False

    @cached_property
    def task(self):
        return Task(self.kind, tuple(map(str, range(2 if self.kind == "binary" else self.width))))

    def sample(self, rng, units):
        """Both methods' logits, the targets and the groups."""
        groups = np.arange(units).repeat(rng.integers(1, 2 * self.size, units))
        rows = units if self.copies else len(groups)
        ease = 1 if self.copies or self.size == 1 else rng.lognormal(0, 0.5, units)[groups, None]
        shape = rows, self.task.width
        logits = ease * self.spread * rng.normal(size=shape) - self.rarity * np.arange(1, shape[1] + 1)
        if self.kind == "multiclass":
            targets = sampled(rng, logits)
        elif self.kind == "regression":
            targets = logits + _deviation(logits) * rng.standard_t(8, shape)
        else:
            targets = 1.0 * (rng.random(shape) < special.expit(logits))
        other = (1 if self.kind == "regression" else 1.6) * (logits + 0.5 * rng.normal(size=shape))
        taken = groups if self.copies else slice(None)
        return *(torch.from_numpy(part[taken]) for part in (logits, other, targets)), groups

    def prediction(self, logits):
        if self.kind != "regression":
            return likelihood_of(self.task).point(logits)
        variance = _deviation(logits) ** 2
        return Prediction(logits, variance.sum(1), variance=variance)

    def estimates(self, rng, units, resamples):
        *methods, targets, groups = self.sample(rng, units)
        scorer = Scorer(self.task, targets, groups=torch.from_numpy(groups), resamples=resamples)
        first, second = (scorer.score(self.prediction(logits)) for logits in methods)
        found = {
            "": first.estimates,
            ", overconfident": second.estimates,
            ", difference": second.minus(first),
        }
        return {key + suffix: value for suffix, part in found.items() for key, value in part.items()}

    @cached_property
    def truth(self):
        found = self.estimates(
            np.random.default_rng(10**6), _POPULATION // (1 if self.copies else self.size), 0
        )
        truth = {key: estimate["value"] for key, estimate in found.items()}
        return truth | dict.fromkeys(("ece", "ece_equal_mass", "ece_per_class"), 0)

    def __call__(self, seed):
        return misses(self.estimates(np.random.default_rng(seed), self.units, _RESAMPLES), self.truth)


def _deviation(mean):
    return 0.5 + abs(mean) / 4


class Answers(World):
    """The metrics of `answer`, and the recall at 90% precision of `distill`."""

    def estimates(self, rng, units, resamples):
        logits, other, right, groups = self.sample(rng, units)
        scorer = Scorer(ANSWERS, right.double(), groups=torch.as_tensor(groups), resamples=resamples)
        own, baseline = (scorer.score(self.prediction(scores)) for scores in (logits, other))
        recall = recall_at_precision(Bootstrap(groups, 0, resamples), self.prediction(logits), right, 0.9)
        return own.estimates | {"aurc_change": scorer.aurc_change(own, baseline), "recall": recall.estimate()}


def bias(subjects):
    """A skewed lean for each subject. The ablation halves it, and random edges move it by up to a fifth."""

    def draw(seed):
        rng, members = np.random.default_rng(seed), np.arange(subjects).repeat(4)
        before = rng.gamma(4, 0.05, subjects)[members] + 0.05 * rng.normal(size=len(members))
        after, random = before / 2, [before * rng.uniform(0.8, 1.2) for _ in range(20)]
        found = effect(before, after, random, members, seed)
        del found["random_draws"]
        return misses(found, {"before": 0.2, "after": 0.1, "change": -0.1, "random": 0.2, "ratio": 5})

    return draw


def hellaswag(seed):
    found = describe_accuracy(100, *np.random.default_rng(seed).binomial(100, [0.28, 0.8]).tolist())
    del found["items"]
    return misses(found, {"accuracy": 0.28, "accuracy_normalised": 0.8})


CASES = [
    Case("metrics: 1,000 rows", World("multiclass", 1000)),
    Case("metrics: 30 rows", World("multiclass", 30)),
    Case("metrics: 100 rows, 98% right", World("binary", 100, spread=25)),
    Case("metrics: 200 rows, 20 classes, some rare", World("multiclass", 200, 20, rarity=0.4)),
    Case("metrics: 150 rows, multi-label, some rare", World("multilabel", 150, 6, rarity=1.5)),
    Case("metrics: 50 rows, each about 5 times", World("multiclass", 50, size=5, copies=True)),
    Case("metrics: 8 groups of about 30", World("multiclass", 8, size=30)),
    Case("metrics: regression, 60 rows", World("regression", 60, 1)),
    Case("metrics: regression, 10 groups of about 20", World("regression", 10, 1, size=20)),
    Case("answer: 60 questions", Answers("binary", 60, rarity=-1.5)),
    Case("answer: 150 questions, 98% right", Answers("binary", 150, spread=1.5, rarity=-5)),
    Case("answer: 100 passages of about 5", Answers("binary", 100, rarity=-1.5, size=5)),
    Case("audit bias: 4 subjects", bias(4)),
    Case("audit bias: 20 subjects", bias(20)),
    Case("hellaswag: 100 items", hellaswag),
]
