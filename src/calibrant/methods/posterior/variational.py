"""Mean-field variational Bayes by backpropagation (Blundell et al. 2015), with noise on the logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.core.method import Fit, unconverged
from calibrant.core.optimise import minimise
from calibrant.methods.posterior.base import HeadMethod
from calibrant.methods.posterior.curvature import fit_curvature, level_thin
from calibrant.methods.posterior.landscape import Landscape
from calibrant.methods.posterior.predictors import NOISE_DRAWS, GaussianHead
from calibrant.methods.sharpness import antithetic_normal

_NOISE_VALUES = 2**16


@dataclass(frozen=True, kw_only=True)
class Variational(HeadMethod):
    """Independent Gaussian weights N(M, S²) that maximise the evidence lower bound.

        −ELBO = λ Σ E loss(Mφ + √(S²φ²) ε, y) + Σ [τ(S² + (M − W₀)²)/2 − ln S] + const

    The draws ε are fixed, antithetic and of unit variance, so the objective is smooth and L-BFGS applies.
    """

    def approximate(self, landscape: Landscape, generator: torch.Generator) -> Fit:
        energy, mode = landscape.energy, landscape.point
        likelihood, design, dense = energy.likelihood, energy.design, energy.dense
        squares = design.square()
        draws = 2 * max(1, min(32, _NOISE_VALUES // dense.numel()))
        noise = antithetic_normal(draws, dense.shape, generator, mode)
        noise /= noise.square().mean(0).sqrt().clamp_min(1e-12)

        def objective(point: Tensor) -> tuple[float, Tensor]:
            mean, log_scale = point
            variance, shift = (2 * log_scale).exp(), mean - energy.centre
            spread = (squares @ variance.T).sqrt()
            logits = energy.logits(mean[None])[:, 0] + spread * noise
            residual = energy.tempering * likelihood.gradient(logits, dense)
            value = energy.tempering * likelihood.loss(logits, dense).sum(dtype=torch.float64) / draws
            value += (energy.precision / 2 * (variance + shift.square()) - log_scale).sum(dtype=torch.float64)
            by_mean = residual.mean(0).T @ design + energy.precision * shift
            by_scale = variance * (((residual * noise).mean(0) / spread).T @ squares + energy.precision) - 1
            return value.item(), torch.stack([by_mean, by_scale])

        diagonal = fit_curvature("diagonal", likelihood, design, energy.logits(mode[None])[:, 0])
        best = minimise(
            objective,
            torch.stack([mode, energy.spectrum(diagonal).log() / 2]),
            precondition=lambda gradient: torch.stack(
                [landscape.displace(landscape.whiten(gradient[0])), gradient[1] / 2]
            ),
            tolerance=mode.numel() * (1e-10 if mode.dtype == torch.float64 else 1e-5),
            max_steps=100,
        )
        rows, shares, copies = landscape.distinct()
        mean, variance = best.point[0], level_thin((2 * best.point[1]).exp(), shares)
        fixed = antithetic_normal(NOISE_DRAWS, mode.shape[:1], generator, mode)
        head = GaussianHead(likelihood, 1.0, mean, diagonal.shareable(rows, shares, copies), variance, fixed)
        return Fit(head, warnings=unconverged(best))
