"""Hamiltonian Monte Carlo (Neal 2011): the exact reference for the other samplers."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.methods.posterior.chains import Sampler
from calibrant.methods.posterior.gradients import stiffness
from calibrant.methods.posterior.landscape import Landscape

_ACCEPTANCE = 0.8
_MOST_LEAPS = 32


@dataclass(frozen=True, kw_only=True)
class HMC(Sampler):
    """Full-batch leapfrog with a Metropolis test.

    A trajectory lasts about a quarter period of the whitened posterior. The leap is tuned during burn-in for
    80% acceptance, and jittered to avoid resonance.
    """

    def walk(
        self, landscape: Landscape, start: Tensor, generator: torch.Generator, notes: dict[str, float]
    ) -> Iterator[Tensor]:
        def evaluate(position: Tensor) -> tuple[Tensor, Tensor]:
            value, gradient = landscape.energy(landscape.point + landscape.displace(position))
            return value, landscape.whiten(gradient)

        def kinetic(momentum: Tensor) -> Tensor:
            return momentum.square().sum((1, 2), dtype=torch.float64) / 2

        leap = start[0].numel() ** -0.25 / math.sqrt(stiffness(landscape, start))
        position, accepted = start, 0.0
        energy, gradient = evaluate(position)
        for step in itertools.count(1 - self.burn_in):
            size = leap * (0.8 + 0.4 * torch.rand((), generator=generator).item())
            momentum = torch.randn(start.shape, generator=generator, dtype=start.dtype)
            before, trial, trial_gradient = energy + kinetic(momentum), position, gradient
            for _ in range(min(_MOST_LEAPS, math.ceil(math.pi / 2 / leap))):
                momentum = momentum - size / 2 * trial_gradient
                trial = trial + size * momentum
                trial_energy, trial_gradient = evaluate(trial)
                momentum = momentum - size / 2 * trial_gradient
            chance = (before - trial_energy - kinetic(momentum)).exp().nan_to_num(0).clamp_max(1)
            accept = torch.rand(len(start), generator=generator) < chance
            energy = torch.where(accept, trial_energy, energy)
            position = torch.where(accept[:, None, None], trial, position)
            gradient = torch.where(accept[:, None, None], trial_gradient, gradient)
            if step <= 0:
                leap = min(1.0, leap * math.exp((chance.mean().item() - _ACCEPTANCE) / 2))
            else:
                accepted += accept.double().mean().item()
                notes.update(step_size=leap, acceptance=accepted / step)
            yield landscape.point + landscape.displace(position)
