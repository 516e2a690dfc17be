"""Score every setting on a grid, and certify the one with the best bound."""

import itertools
import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from calibrant import metrics
from calibrant.commands.audit_tempering import bounds
from calibrant.commands.audit_tempering.posterior import GridPoint, standard_noise
from calibrant.commands.audit_tempering.subjects import Subject
from calibrant.core.encoded import Encoded
from calibrant.core.likelihood import likelihood_of
from calibrant.core.prediction import Prediction
from calibrant.core.task import Task
from calibrant.metrics.calibration import BINS

_TEMPERINGS = tuple(10.0**power for power in range(-2, 7))
_PRIOR_SCALES = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0)
"""Prior variances, as multiples of the evidence's. They depend on train alone, and δ is split between them."""
_CERTIFICATE_DRAWS = 1000
LEAST_ROWS = 8
_MONTE_CARLO_SHARE = 0.2  # of δ


def grid(subject: Subject, variance: float) -> list[GridPoint]:
    variances = [scale * variance for scale in _PRIOR_SCALES]
    return list(itertools.starmap(GridPoint, itertools.product(subject.curvatures, variances, _TEMPERINGS)))


@dataclass
class Bench:
    """Labelled rows on which settings are scored."""

    task: Task
    subject: Subject
    rows: Encoded

    def __post_init__(self) -> None:
        self.likelihood, self.forward = likelihood_of(self.task), self.subject.forward_on(self.rows)
        self.scorer = metrics.Scorer(self.task, self.rows.y, resamples=0)

    def score(self, probs: Tensor) -> dict[str, Any]:
        prediction = Prediction(probs.double(), probs.new_zeros(len(probs)))
        return {
            "error": 1 - metrics.correct(self.task, prediction, self.rows.y).double().mean().item(),
            "nll": self.likelihood.nll(prediction, self.rows.y).mean().item(),
            "ece": self.scorer.binned_ece(prediction, BINS)["value"],
        }

    def wrong(self, logits: Tensor) -> Tensor:
        """Whether each of (..., rows, width) logits gives a wrong label."""
        if self.likelihood.coupled:
            return logits.argmax(-1) != self.rows.y
        return ((logits >= 0) != (self.rows.y > 0.5)).any(-1)

    def run(self, setting: GridPoint, noise: list[list[Tensor]]) -> dict[str, float]:
        """Scores of the averaged prediction, and the Gibbs error: that of one draw, on average."""
        total, wrong, draws = torch.zeros_like(self.rows.logits, dtype=torch.float64), 0, 0
        for part in noise:
            logits = self.forward(setting.shifts(self.subject, part))
            total += self.likelihood.link(logits.double()).sum(0)
            wrong, draws = wrong + int(self.wrong(logits).sum()), draws + len(logits)
        return self.score(total / draws) | {"gibbs_error": wrong / (draws * len(self.rows))}


def certify(
    bench: Bench, kept: Tensor, errors: dict[GridPoint, float], confidence: float, generator: torch.Generator
) -> dict[str, Any]:
    """Choose a setting by its estimated Gibbs `errors`, then bound its error with fresh draws.

    The rows of `bench` must be unseen by the model, and those in `kept` independent. The error that is bounded
    is the larger of theirs and that of all rows, in which a common input weighs as much as it occurs. Choosing
    the posterior is free, since the bounds hold for all posteriors at once. Choosing among the priors is not.
    """
    subject, n, delta = bench.subject, len(kept), 1 - confidence
    each_prior = delta * (1 - _MONTE_CARLO_SHARE) / len(_PRIOR_SCALES)
    setting = min(errors, key=lambda s: bounds.kl_bound(errors[s], s.divergence(subject), n, each_prior))
    noise = standard_noise(subject, _CERTIFICATE_DRAWS, generator)
    mistakes = [bench.wrong(bench.forward(setting.shifts(subject, z))).sum(0) for z in noise]

    def worse_mean(wrong: Tensor) -> float:
        return max(wrong[kept].double().mean().item(), wrong.double().mean().item())

    gibbs = worse_mean(torch.stack(mistakes).sum(0)) / _CERTIFICATE_DRAWS
    upper = bounds.monte_carlo_error(gibbs, _CERTIFICATE_DRAWS, delta * _MONTE_CARLO_SHARE)
    divergence, error = setting.divergence(subject), worse_mean(bench.wrong(bench.rows.logits))
    found = bounds.all_bounds(upper, divergence, n, each_prior)
    return asdict(setting) | {
        "error_bound": found["kl"],
        "confidence": confidence,
        "bounds": found,
        "n": n,
        "kl": divergence,
        "draws": _CERTIFICATE_DRAWS,
        "gibbs_error": gibbs,
        "gibbs_error_bound": upper,
        "holdout_error": error,
        "holdout_bound": bounds.holdout_bound(math.ceil(error * n - 1e-9), n, delta),
    }
