"""The stochastic-gradient step that SGHMC and SGLD share."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.core.settings import check_count, check_number, checked
from calibrant.methods.posterior.chains import Sampler
from calibrant.methods.posterior.gradients import MinibatchGradient, stiffness
from calibrant.methods.posterior.landscape import Landscape

_INFLATION = 0.1  # the share by which minibatch noise may widen the posterior's variance
_SMALLEST_BATCH = 256


@dataclass(frozen=True, kw_only=True)
class Langevin(Sampler):
    """V ← (1 − α)V − η∇Ũ + √(2αη) (ε + ε′)/2, then W ← W + V, in whitened coordinates.

    ε′ is the last step's noise. Averaging the two (Leimkuhler and Matthews 2013) makes the stationary
    distribution of a Gaussian exact at any stable step, so `step_size` η can be near the inverse of the largest
    curvature. Gradient noise of variance ν widens it by ην/(2α). `batch_size` is chosen to keep that under a
    tenth; if it is given, the step is shortened instead.
    """

    step_size: float | None = checked(None, check_number)
    batch_size: int | None = checked(None, check_count)

    @abstractmethod
    def damping(self, step_size: float) -> float:
        """α."""

    def _plan(self, gradient: MinibatchGradient, start: Tensor) -> tuple[float, int]:
        rows, noise = len(gradient.logits), gradient.noise(start)

        def needed(step: float) -> int:
            return math.ceil(step * noise / (2 * self.damping(step) * _INFLATION))

        step = self.step_size or 1 / stiffness(gradient.landscape, start)
        batch = self.batch_size or max(_SMALLEST_BATCH, needed(step))
        while self.step_size is None and batch < min(rows, needed(step)):
            step *= 0.8
        return step, min(batch, rows)

    def walk(
        self, landscape: Landscape, start: Tensor, generator: torch.Generator, notes: dict[str, float]
    ) -> Iterator[Tensor]:
        gradient = MinibatchGradient(landscape, generator)
        step, batch = self._plan(gradient, start)
        friction = self.damping(step)
        notes.update(step_size=step, batch_size=batch)

        def kick() -> Tensor:
            return (
                torch.randn(start.shape, generator=generator, dtype=start.dtype)
                * (friction * step / 2) ** 0.5
            )

        position, velocity, last = start, torch.zeros_like(start), kick()
        while True:
            shift, fresh = landscape.displace(position), kick()
            yield landscape.point + shift
            velocity = (1 - friction) * velocity - step * gradient(position, shift, batch) + last + fresh
            position, last = position + velocity, fresh
