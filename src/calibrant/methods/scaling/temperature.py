"""Temperature scaling (Guo et al. 2017), fitted as probmetrics does."""

import math
from dataclasses import dataclass
from functools import cache

from scipy.optimize import brentq
from torch import Tensor

from calibrant.core.encoded import Encoded, Runner
from calibrant.core.likelihood import Likelihood
from calibrant.core.method import Fit, FittedMethod, Method, Problem, Tuner
from calibrant.core.prediction import Prediction
from calibrant.methods.scaling.floor import floored

LOG_BOUND = 12.0


@dataclass(frozen=True)
class Tempered(FittedMethod, tag="tempered"):
    """link(sharpness · z), mixed with a share `smoothing` of the uniform distribution."""

    likelihood: Likelihood
    sharpness: float
    smoothing: float

    def predict(self, rows: Encoded, runner: Runner | None = None) -> Prediction:
        point = self.likelihood.point(rows.logits, self.sharpness)
        return self.likelihood.smooth(point, self.smoothing, rows.logits)


@dataclass(frozen=True, kw_only=True)
class Temperature(Method):
    """Divide the logits by the one number that minimises NLL on val. For regression, scale the variance."""

    @floored
    def prepare(self, problem: Problem) -> Tuner:
        def tune(folds: tuple[int, ...]) -> Fit:
            predictor, warnings = temperature_on(problem, folds)
            return Fit(predictor, {"temperature": 1 / predictor.sharpness}, warnings)

        return tune


def temperature_on(problem: Problem, folds: tuple[int, ...]) -> tuple[Tempered, tuple[str, ...]]:
    """The temperature of these val folds, which many methods start from."""

    def compute() -> tuple[Tempered, tuple[str, ...]]:
        rows = problem.rows_of(folds)
        return fit_temperature(problem.likelihood_on(folds), problem.val.logits[rows], problem.val.y[rows])

    return problem.shared.get(("temperature", folds), compute)


def fit_temperature(
    likelihood: Likelihood, logits: Tensor, targets: Tensor
) -> tuple[Tempered, tuple[str, ...]]:
    """The best temperature for n rows, with any warning about it.

    The output is smoothed by 1/(n + 1), since n rows cannot vouch for rarer errors. If that leaves the fit
    worse than the model as it is, the model stays as it is.
    """
    logits = logits.double()
    dense = likelihood.dense(targets, logits)
    smoothing = 1 / (len(logits) + 1)
    log_sharpness = _best_log_sharpness(likelihood, logits, dense)
    warnings: tuple[str, ...] = ()
    if log_sharpness > LOG_BOUND - 0.01:
        warnings = (
            "The temperature reached its lower bound, because the model makes no error on val. "
            "It was fitted to smoothed labels instead; add harder or more rows.",
        )
        softened = likelihood.smooth(Prediction(dense, dense.sum(-1)), smoothing, logits).mean
        log_sharpness = _best_log_sharpness(likelihood, logits, softened)
    elif log_sharpness < 0.01 - LOG_BOUND:
        warnings = (
            "The temperature reached its upper bound, because the model does no better than chance on val. "
            "Check that the labels mean what the model's outputs mean.",
        )
    candidates = Tempered(likelihood, math.exp(log_sharpness), smoothing), Tempered(likelihood, 1.0, 0.0)
    rows = Encoded(logits)
    return min(candidates, key=lambda c: likelihood.nll(c.predict(rows), targets).mean().item()), warnings


def _best_log_sharpness(likelihood: Likelihood, logits: Tensor, dense: Tensor) -> float:
    """log β at the minimum. NLL is convex in β = 1/T, so the sign of its slope says where that lies."""

    @cache
    def slope(point: float) -> float:
        return likelihood.sharpness_slope(logits, dense, math.exp(point))

    # A slope of 0 counts as falling: it is what remains of one when every probability has rounded to 0 or 1.
    rising = slope(0.0) > 0
    near, step = 0.0, -0.5 if rising else 0.5
    while (slope(far := max(-LOG_BOUND, min(LOG_BOUND, near + step))) > 0) == rising:
        if abs(far) == LOG_BOUND:
            return far
        near, step = far, 2 * step
    return brentq(slope, near, far, xtol=1e-7)
