"""Laplace inference with dense matrices, after Rasmussen and Williams (2006), algorithms 3.1 and 5.1.

Only B = I + W^½KW^½ is ever factored, so duplicate rows, which make K singular, do no harm.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from calibrant.methods.fusion.kernel import FusionRows, Kernel, squared_distances
from calibrant.methods.fusion.posterior import Posterior

_NEWTON_STEPS, _HALVINGS = 100, 30
_TUNING_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Mode:
    """The most probable `latent` f = m + Ka, with a in `weights`, R = W^½B⁻¹W^½, and the evidence log Z."""

    latent: Tensor
    weights: Tensor
    reduction: Tensor
    evidence: float


def log_likelihood(latent: Tensor, y: Tensor) -> float:
    return F.logsigmoid((2 * y - 1) * latent).sum().item()


def find_mode(
    covariance: Tensor, mean: Tensor, y: Tensor, guess: Tensor | None = None, tolerance: float = 1e-7
) -> Mode:
    """Newton's method with step halving, until no latent value moves by more than `tolerance`.

    With p = sigmoid(f) and W = diag(p(1 − p)): b = W(f − m) + y − p, a = b − W^½B⁻¹W^½Kb, and
    log Z = −½aᵀ(f − m) + log p(y | f) − ½log|B|. The first step is taken from `guess`.
    """
    weights, latent, value = torch.zeros_like(y), mean, log_likelihood(mean, y)
    around = mean if guess is None else guess
    for _ in range(_NEWTON_STEPS):
        probs = around.sigmoid()
        root = (probs * (1 - probs)).sqrt()
        scaled = (covariance * root).mul_(root[:, None])
        scaled.diagonal().add_(1)
        factor = torch.linalg.cholesky(scaled)
        pull = root.square() * (around - mean) + y - probs
        half = torch.linalg.solve_triangular(factor, (root * (covariance @ pull))[:, None], upper=False)
        step = pull - root * torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0] - weights
        move = covariance @ step
        for _ in range(_HALVINGS):
            trial = log_likelihood(latent + move, y) - (weights + step).dot(latent + move - mean).item() / 2
            if trial >= value - 1e-9:
                weights, latent, value = weights + step, latent + move, trial
                break
            step, move = step / 2, move / 2
        if (latent - around).abs().max() < tolerance:
            break
        around = latent
    reduction = torch.cholesky_inverse(factor).mul_(root).mul_(root[:, None])
    return Mode(latent, weights, reduction, value - factor.diagonal().log().sum().item())


def slopes(mode: Mode, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """∂log Z/∂K = ½(aaᵀ − R) + zaᵀ and ∂log Z/∂m = a + z.

    z = (I − RK)u carries the movement of the mode, for u = −½diag(K − KRK)·p(1 − p)(1 − 2p). As
    W^½(K − KRK)W^½ = I − B⁻¹, the diagonal times p(1 − p) is diag(KR).
    """
    u = -0.5 * (covariance * mode.reduction).sum(1) * (1 - 2 * mode.latent.sigmoid())
    z = u - mode.reduction @ (covariance @ u)
    return torch.addr(mode.reduction, mode.weights / 2 + z, mode.weights, beta=-0.5), mode.weights + z


class ExactEvidence:
    """log Z of `rows` as a function of the kernel, summed over columns, to be differentiated by autograd.

    With `given`, a posterior from cheap rows alone whose kernel stays fixed, it is conditional on those rows.
    """

    def __init__(
        self, rows: FusionRows, given: Posterior | None = None, tolerance: float = _TUNING_TOLERANCE
    ) -> None:
        self._rows, self._tolerance = rows, tolerance
        self._distances = squared_distances(rows.x, rows.x)
        self._guesses: dict[int, Tensor] = {}
        self._known = []
        if given is not None:
            cross = given.cross(rows.x, False)
            parts = zip(given.weights, given.reduction, strict=True)
            self._known = [(cross @ weights, cross @ reduction @ cross.T) for weights, reduction in parts]

    def __call__(self, kernel: Kernel) -> Tensor:
        gold = self._rows.gold
        prior, loading = kernel.between(self._distances, gold, gold), kernel.loading(gold)
        total = prior.new_zeros(())
        for column, y in enumerate(self._rows.y.T):
            mean, covariance = torch.zeros_like(y), prior
            if self._known:
                known, explained = self._known[column]
                mean, covariance = loading * known, prior - explained * loading * loading[:, None]
            fixed = covariance.detach()
            mode = find_mode(fixed, mean.detach(), y, self._guesses.get(column), self._tolerance)
            self._guesses[column] = mode.latent
            by_covariance, by_mean = slopes(mode, fixed)
            linear = (by_covariance * covariance).sum() + by_mean.dot(mean)
            total = total + mode.evidence + linear - linear.detach()
        return total


def exact_posterior(kernel: Kernel, rows: FusionRows, given: Posterior | None = None) -> Posterior:
    """Condition the prior on `rows`, or update `given`, a posterior from other rows, all of them cheap.

    After `given`, a row's covariance with the new rows is kᵀJ, for J = [−R·K(points, rows); I].
    """
    points, gold, old = rows.x, rows.gold, 0
    if given is not None:
        points, gold, old = torch.cat([given.points, points]), torch.cat([given.gold, gold]), len(given.gold)
    prior = kernel.between(squared_distances(points, rows.x), gold, rows.gold)
    cross, own = prior[:old], prior[old:]
    weights = points.new_zeros(rows.y.shape[1], len(points))
    reduction = points.new_zeros(*weights.shape, len(points))
    for column, y in enumerate(rows.y.T):
        if given is None:
            mode = find_mode(own, torch.zeros_like(y), y)
        else:
            lift = -given.reduction[column] @ cross
            mode = find_mode(own + cross.T @ lift, given.weights[column] @ cross, y)
            mixed = lift @ mode.reduction
            weights[column, :old] = given.weights[column] + lift @ mode.weights
            reduction[column, :old, :old] = given.reduction[column] + mixed @ lift.T
            reduction[column, :old, old:], reduction[column, old:, :old] = mixed, mixed.T
        weights[column, old:], reduction[column, old:, old:] = mode.weights, mode.reduction
    return Posterior(kernel, points, gold, weights, reduction)
