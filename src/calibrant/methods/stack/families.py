"""Pooling in log space, which is linear in a distribution's natural parameters.

For a classifier those are the logits. For a Gaussian they are (μ/σ², 1/σ²), so the pool weighs by precision.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.core.likelihood import Gaussian, Likelihood
from calibrant.core.prediction import Prediction
from calibrant.core.privacy import copy_numbers, rare_outputs
from calibrant.core.records import Record

_VOTE_SMOOTHING = 0.02  # the share of the base rates in a vote


@dataclass(frozen=True)
class Logits(Record, tag="logit-family"):
    likelihood: Likelihood

    def code(self, targets: Tensor, like: Tensor) -> Tensor:
        """Targets as the members learn them."""
        return self.likelihood.dense(targets, like)

    def moments(self, coded: Tensor) -> Tensor:
        """What a vote averages."""
        return coded

    def kinds(self, coded: Tensor) -> Tensor:
        """Rows that differ in this are best kept out of one mean."""
        return copy_numbers(coded)

    def rare(self, coded: Tensor) -> Tensor:
        return rare_outputs(coded)

    def intercept(self, coded: Tensor) -> Tensor:
        return self.likelihood.unlink(self.prior(coded))

    def prior(self, coded: Tensor) -> Tensor:
        """The smoothed mean of `moments`."""
        return (coded.sum(0) + 0.5) / (len(coded) + (coded.shape[1] / 2 if self.likelihood.coupled else 1))

    def of_model(self, logits: Tensor) -> Tensor:
        return self.likelihood.centre(logits.float())

    def of_probe(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Natural parameters, and their standard deviations under the probe's posterior."""
        return self.likelihood.centre(mean), variance.sqrt()

    def of_vote(self, moments: Tensor, prior: Tensor) -> Tensor:
        return self.likelihood.centre(self.likelihood.unlink(torch.lerp(moments, prior, _VOTE_SMOOTHING)))

    def units(self, members: Tensor, coded: Tensor) -> Tensor:
        """A size for each of (members, rows, width), by which one penalty can serve them all."""
        return members.square().mean((1, 2)).sqrt().clamp_min(1e-6)

    def loss(self, pooled: Tensor, coded: Tensor) -> Tensor:
        return self.likelihood.loss(pooled, coded)

    def gradient(self, pooled: Tensor, coded: Tensor) -> Tensor:
        return self.likelihood.gradient(pooled, coded)

    def hessian_product(self, pooled: Tensor, vector: Tensor) -> Tensor:
        return self.likelihood.hessian_product(pooled, vector)

    def prediction(self, pooled: Tensor, draws: Tensor) -> Prediction:
        point, information = self.likelihood.point(pooled), self.likelihood.mixture(draws).epistemic
        assert information is not None
        return Prediction(point.mean, point.total, torch.minimum(information, point.total))


@dataclass(frozen=True)
class Precisions(Record, tag="precision-family"):
    """Members learn (y − `centre`)/`scale`, under the unit-noise `likelihood`. The methods mirror `Logits`."""

    likelihood: Likelihood
    centre: Tensor
    scale: Tensor

    def code(self, targets: Tensor, like: Tensor) -> Tensor:
        return ((targets - self.centre) / self.scale).to(like.dtype)

    def moments(self, coded: Tensor) -> Tensor:
        return torch.cat([coded, coded.square()], -1)

    def kinds(self, coded: Tensor) -> Tensor:
        """The tenth that the first target falls in."""
        return coded[:, 0].argsort().argsort() * 10 // len(coded)

    def rare(self, coded: Tensor) -> Tensor:
        return torch.zeros(coded.shape[1], dtype=torch.bool)

    def intercept(self, coded: Tensor) -> Tensor:
        return coded.mean(0)

    def prior(self, coded: Tensor) -> Tensor:
        return self.moments(coded).mean(0)

    def _natural(self, mean: Tensor, variance: Tensor) -> Tensor:
        return torch.cat([mean / variance, 1 / variance], -1)

    def of_model(self, logits: Tensor) -> Tensor:
        mean = ((logits - self.centre) / self.scale).float()
        return self._natural(mean, torch.ones_like(mean))

    def of_probe(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        spread = variance.sqrt() / (1 + variance)
        return self._natural(mean, 1 + variance), torch.cat([spread, torch.zeros_like(spread)], -1)

    def of_vote(self, moments: Tensor, prior: Tensor) -> Tensor:
        mean, square = moments.chunk(2, -1)
        return self._natural(mean, (square - mean.square()).clamp_min(0) + _VOTE_SMOOTHING)

    def units(self, members: Tensor, coded: Tensor) -> Tensor:
        """The divisor that calibrates each member's variance."""
        scaled, precision = members.chunk(2, -1)
        return (precision * (scaled / precision - coded).square()).mean((1, 2)).clamp_min(1e-10)

    def loss(self, pooled: Tensor, coded: Tensor) -> Tensor:
        scaled, precision = pooled.chunk(2, -1)
        return ((precision * coded - scaled).square() / precision - precision.log()).sum(-1) / 2

    def gradient(self, pooled: Tensor, coded: Tensor) -> Tensor:
        scaled, precision = pooled.chunk(2, -1)
        mean = scaled / precision
        return torch.cat([mean - coded, (coded.square() - mean.square() - 1 / precision) / 2], -1)

    def hessian_product(self, pooled: Tensor, vector: Tensor) -> Tensor:
        (scaled, precision), (first, second) = pooled.chunk(2, -1), vector.chunk(2, -1)
        mean = scaled / precision
        move = (first - mean * second) / precision
        return torch.cat([move, second / (2 * precision.square()) - mean * move], -1)

    def prediction(self, pooled: Tensor, draws: Tensor) -> Prediction:
        (scaled, precision), (drawn, drawn_precision) = (
            pooled.double().chunk(2, -1),
            draws.double().chunk(2, -1),
        )
        variance = self.scale.square() / precision
        spread = torch.minimum((drawn / drawn_precision).var(0, correction=0) * self.scale.square(), variance)
        return Prediction(
            self.centre + self.scale * scaled / precision, variance.sum(-1), spread.sum(-1), variance
        )


Family = Logits | Precisions


def family_of(likelihood: Likelihood, outputs: Tensor) -> Family:
    """A regression is standardised by the model's own `outputs`, so that no label is read."""
    if not isinstance(likelihood, Gaussian):
        return Logits(likelihood)
    scale, centre = torch.std_mean(outputs.double(), 0, correction=0)
    return Precisions(Gaussian(torch.ones_like(scale)), centre, torch.where(scale > 0, scale, 1.0))
