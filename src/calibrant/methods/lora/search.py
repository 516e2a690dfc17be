"""TFB's variance search: the largest σ that changes a score on the anchor rows by no more than a tolerance."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from calibrant.core.encoded import Encoded, Inputs, Runner
from calibrant.core.errors import InputError, NotApplicable
from calibrant.core.likelihood import Gaussian, Likelihood
from calibrant.core.method import Problem
from calibrant.core.prediction import Prediction
from calibrant.core.settings import check_choice, check_count, check_flag, check_number, checked
from calibrant.core.task import Task, TaskKind
from calibrant.methods.lora.anchors import SOURCES, Anchors
from calibrant.methods.lora.base import AdapterMethod
from calibrant.methods.lora.noise import AdapterNoise, signal, unit_variance
from calibrant.metrics import correct, predicted
from calibrant.models.adapters.lora import adapter_layers

_TOLERANCES = {"nll": 2.5, "accuracy": 0.01}
_STEPS = 8  # lattice points for each doubling of σ
_BELOW, _ABOVE = 15 * _STEPS, 7 * _STEPS  # how far the search goes from its start


@dataclass(frozen=True)
class Found:
    sigma: float
    anchors: Encoded
    diagnostics: dict[str, Any]
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class VarianceSearch(AdapterMethod):
    """The settings that choose σ, unless `sigma` gives it.

    `search` is `nll`, which allows a relative change of `tolerance`, or `accuracy`, which allows that drop. Either
    way no more than `max_flips` of the answers may change. `anchor_rows` rows are drawn from `anchors`:
    `unlabelled`, `train` or `val`. Unless `labelled`, the adapter's own answers stand in for their labels.
    `per_draw` averages the scores of the draws, where the default scores their average.
    """

    sigma: float | None = checked(None, check_number)
    draws: int = checked(10, check_count, least=2)
    search: str = checked("nll", check_choice, choices=_TOLERANCES)
    tolerance: float | None = checked(None, check_number)
    max_flips: float | None = checked(0.03, check_number, below=1, optional=True)
    anchors: str = checked("auto", check_choice, choices=("auto", *SOURCES))
    anchor_rows: int = checked(500, check_count)
    labelled: bool = checked(False, check_flag)
    per_draw: bool = checked(False, check_flag)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labelled and self.anchors == "unlabelled":
            raise InputError("labelled is set, but the anchors are unlabelled. Use train or val anchors.")

    @property
    def splits_rows(self) -> bool:
        return False

    def check(self, runner: Runner, sample: Inputs) -> None:
        super().check(runner, sample)
        with runner.interior(sample) as inside:
            if not any(map(signal, adapter_layers(inside.module))):
                raise NotApplicable("The adapter's update BA is zero in every layer. Train it first.")

    def noise_at(self, sigma: float, seed: int) -> AdapterNoise:
        return AdapterNoise(sigma, self.draws, seed)

    def anchors_of(self, problem: Problem) -> Anchors:
        source = self.anchors
        if source == "auto":
            source = "val" if self.labelled or problem.unlabelled is None else "unlabelled"
        return Anchors.draw(problem, source, self.anchor_rows)

    @property
    def allowed(self) -> float:
        return self.tolerance or _TOLERANCES[self.search]

    def find(self, problem: Problem, folds: tuple[int, ...], *, first: int | None = None) -> Found:
        """σ, from no label outside these folds. `first` uses only that many of the anchors."""
        anchors, likelihood = self.anchors_of(problem), problem.likelihood_on(folds)
        if self.sigma is not None:
            return Found(float(self.sigma), anchors.rows, {"sigma": self.sigma})
        if self.search == "accuracy" and isinstance(likelihood, Gaussian):
            raise NotApplicable("A regression has no accuracy. Set its `search` to nll.")
        used = torch.arange(len(anchors.rows))
        if self.labelled and anchors.source == "val":
            used = used[torch.isin(anchors.index, problem.rows_of(folds))]
        if not len(used):
            raise NotApplicable("All of its anchors fell in one fold of val. Raise `anchor_rows`.")
        used, tried = used[:first], {}
        rows = anchors.rows.take(used)

        def strain(point: int) -> float:
            sigma = 2 ** (point / _STEPS)
            draws = anchors.logits(self.noise_at(sigma, problem.seed))[:, used]
            tried[sigma] = {"change": self._change(likelihood, rows, draws)} | flips(likelihood, rows, draws)
            flipped = tried[sigma].get("flip_ratio", 0.0) / (self.max_flips or math.inf)
            return round(max(tried[sigma]["change"] / self.allowed, flipped), 9)

        signals, variances = zip(*self.strengths(problem).values(), strict=True)
        start = round(_STEPS * math.log2(sum(signals) / sum(variances)) / 2)  # where noise equals signal
        point = largest_passing(strain, start, start - _BELOW, start + _ABOVE)
        sigma = 0.0 if point is None else 2 ** (point / _STEPS)
        diagnostics = {
            "sigma": sigma,
            "search": self.search,
            "tolerance": self.allowed,
            "max_flips": self.max_flips,
            "anchors": anchors.source,
            "anchor_rows": len(used),
            "tried": [{"sigma": value} | tried[value] for value in sorted(tried)],
        }
        warnings = {
            None: "No σ kept the anchors within the tolerance, so it adds no noise. Raise `tolerance`.",
            start + _ABOVE: f"Even σ = {sigma:.3g} is within the tolerance, so the search stopped there.",
        }
        return Found(sigma, rows, diagnostics, (warnings[point],) if point in warnings else ())

    def _change(self, likelihood: Likelihood, rows: Encoded, draws: Tensor) -> float:
        """The drop in accuracy, or |NLL_σ − NLL₀| / NLL₀.

        A density's NLL has no natural zero, so a regression takes exp(2|NLL_σ − NLL₀|) − 1. With no labels
        that is the relative growth of the predicted variance.
        """
        task, plain = task_of(likelihood, rows), likelihood.point(rows.logits)
        regression = task.kind == "regression"
        targets = rows.y if self.labelled else plain.mean if regression else predicted(task, plain)

        def loss(prediction: Prediction) -> float:
            if self.search == "nll":
                return likelihood.nll(prediction, targets).mean().item()
            return (~correct(task, prediction, targets)).double().mean().item()

        noisy = list(map(likelihood.point, draws)) if self.per_draw else [likelihood.mixture(draws)]
        rise = sum(map(loss, noisy)) / len(noisy) - loss(plain)
        if self.search == "accuracy":
            return rise
        return math.expm1(min(2 * abs(rise), 100)) if regression else abs(rise) / max(loss(plain), 1e-12)

    def strengths(self, problem: Problem) -> dict[str, tuple[float, float]]:
        """‖sBA‖², and tr Cov(ΔW) at σ = 1, for each layer."""
        shape, runner = self.noise_at(1.0, problem.seed).shape, problem.runner

        def compute() -> dict[str, tuple[float, float]]:
            assert runner is not None and problem.val.inputs is not None
            with runner.interior(problem.val.inputs) as inside:
                layers = adapter_layers(inside.module)
            return {layer.name: (signal(layer), unit_variance(layer, shape)) for layer in layers}

        return problem.shared.get(("adapter strengths", shape), compute)


def largest_passing(strain: Callable[[int], float], start: int, lowest: int, highest: int) -> int | None:
    """A point whose strain is at most 1 while the next one's is more; or `highest`; or None if `lowest` fails.

    Each guess takes the strain to grow as σ². The least move doubles while the outcome stays the same, and a guess
    outside the bracket gives way to bisection, so any other law costs only a few more steps.
    """
    good, bad, point = lowest - 1, highest + 1, start
    passed, least = None, 1.0
    while bad - good > 1:
        found = strain(point)
        least, passed = (2 * least if passed == (found <= 1) else 0.5), found <= 1
        good, bad = (point, bad) if passed else (good, point)
        distance = min(2 * _STEPS, abs(math.log2(max(found, 1e-9))) * _STEPS / 2)
        point += math.ceil(max(distance - 0.5, least)) * (1 if passed else -1)
        if not good < point < bad:
            point = (good + bad) // 2
    return None if good < lowest else good


def flips(likelihood: Likelihood, rows: Encoded, draws: Tensor) -> dict[str, float]:
    """The flip ratio, if there are answers to flip: the share that differ from the noiseless adapter's."""
    if isinstance(likelihood, Gaussian):
        return {}
    task = task_of(likelihood, rows)
    same = correct(task, likelihood.mixture(draws), predicted(task, likelihood.point(rows.logits)))
    return {"flip_ratio": (~same).double().mean().item()}


def task_of(likelihood: Likelihood, rows: Encoded) -> Task:
    """A task with unnamed labels, for the metrics."""
    kind: TaskKind = "multiclass" if likelihood.coupled else "multilabel"
    labels = tuple(map(str, range(rows.logits.shape[1])))
    return Task("regression" if isinstance(likelihood, Gaussian) else kind, labels)
