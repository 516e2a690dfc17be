"""The negative log posterior of a linear head, and its minimum."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from calibrant.core.likelihood import Likelihood
from calibrant.core.optimise import Minimum, minimise
from calibrant.methods.posterior.curvature import Curvature

_VALUES_AT_ONCE = 2**18
_SMALL = 2**18
_TILE, _MANY_ROWS = 16, 256  # A product of many rows is slow on a last, partial tile of columns.
_ALL = slice(None)


def working_precision(design: Tensor, outputs: int) -> Tensor:
    """The design in float64 where that costs little, and as it is elsewhere."""
    return design.double() if design.numel() * outputs <= _SMALL else design


def head_logits(design: Tensor, weights: Tensor) -> Tensor:
    """(rows, heads, k) logits of (heads, k, d) weights, from one matrix product."""
    flat = weights.flatten(0, 1)
    if (
        torch.compiler.is_exporting()
        or len(design) < _MANY_ROWS
        or len(flat) < _TILE
        or not len(flat) % _TILE
    ):
        return (design @ flat.T).unflatten(1, weights.shape[:2])
    whole_tiles = design @ F.pad(flat, (0, 0, 0, -len(flat) % _TILE)).T
    return whole_tiles[:, : len(flat)].contiguous().unflatten(1, weights.shape[:2])


def pull_back(residual: Tensor, design: Tensor) -> Tensor:
    """The transpose of `head_logits`: Σ r φᵀ for each head."""
    return (residual.flatten(1).T @ design).unflatten(0, residual.shape[1:])


@dataclass(frozen=True)
class Energy:
    """U(W) = λ Σ loss(Wφ, y) + τ‖W − W₀‖²/2, for several heads at once.

    λ is `tempering`, τ `precision` and W₀ `centre`, which may differ by head. `counts`, (rows, heads), says
    how often each head sees each row. `limits` are the model's own logits, which rule out absent options.
    """

    likelihood: Likelihood
    design: Tensor
    dense: Tensor
    centre: Tensor
    precision: float
    tempering: float = 1.0
    counts: Tensor | None = None
    limits: Tensor | None = None

    def logits(self, weights: Tensor, rows: Tensor | slice = _ALL) -> Tensor:
        """(rows, heads, k) logits of (heads, k, d) weights."""
        logits = head_logits(self.design[rows], weights)
        return logits if self.limits is None else self.likelihood.restrict(logits, self.limits[rows, None])

    def __call__(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's energy, in float64, and its gradient."""
        value, gradient = weights.new_zeros(len(weights), dtype=torch.float64), torch.zeros_like(weights)
        size = max(256, _VALUES_AT_ONCE // (weights.shape[0] * weights.shape[1]))
        for start in range(0, len(self.design), size):
            rows = slice(start, start + size)
            logits, dense = self.logits(weights, rows), self.dense[rows, None]
            loss, residual = self.likelihood.loss(logits, dense), self.likelihood.gradient(logits, dense)
            if self.counts is not None:
                loss, residual = loss * self.counts[rows], residual * self.counts[rows, :, None]
            value += loss.sum(0, dtype=torch.float64)
            gradient += pull_back(residual, self.design[rows])
        shift = weights - self.centre
        prior = self.precision / 2 * shift.square().sum((1, 2), dtype=torch.float64)
        return self.tempering * value + prior, self.tempering * gradient + self.precision * shift

    def spectrum(self, curvature: Curvature) -> Tensor:
        """Eigenvalues of the Laplace covariance, 1/(λe + τ)."""
        return 1 / (self.tempering * curvature.eigenvalues + self.precision)

    def minimum(self, start: Tensor, curvature: Curvature, *, tolerance: float | None = None) -> Minimum:
        """The (heads, k, d) minimisers. By default they end far nearer to it than a posterior draw lies."""
        spectrum = self.spectrum(curvature)

        def objective(weights: Tensor) -> tuple[float, Tensor]:
            value, gradient = self(weights)
            return value.sum().item(), gradient

        if tolerance is None:
            tolerance = start.numel() * (1e-10 if start.dtype == torch.float64 else 1e-5)
        return minimise(
            objective,
            start,
            precondition=lambda gradient: curvature.unrotate(curvature.rotate(gradient) * spectrum),
            tolerance=tolerance,
            max_steps=200,
        )
