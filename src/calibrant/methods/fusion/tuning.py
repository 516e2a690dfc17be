"""Choose a kernel by its evidence, under weak priors that steady the choice when gold rows are few."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from calibrant.methods.fusion.kernel import Kernel

Evidence = Callable[[Kernel], Tensor]

_DRAWS, _RESTARTS = 10, 2
_LEAST_GAIN = 0.01  # nats
_MOST_EVALUATIONS = 40


@dataclass(frozen=True)
class KernelField:
    """A field of `Kernel`, with a normal prior and bounds: on its logarithm, unless it is `signed`."""

    name: str
    centre: float
    spread: float
    low: float
    high: float
    signed: bool = False


def _positive(name: str, centre: float, spread: float, low: float, high: float) -> KernelField:
    return KernelField(name, math.log(centre), spread, math.log(low), math.log(high))


# Lengths are in units of the median distance between rows. Label noise shrinks f_cheap, so |ρ| may pass 1.
CHEAP = (_positive("cheap_variance", 4, 2, 1e-3, 1e3), _positive("cheap_length", 1, 1, 0.02, 30))
GAP = (
    KernelField("rho", 0, 3, -20, 20, signed=True),
    _positive("gap_variance", 1, 2.5, 1e-3, 1e3),
    _positive("gap_length", 1, 1, 0.02, 30),
)
ONE_SOURCE = Kernel(cheap_variance=4.0, cheap_length=1.0, cheap_offset=4.0)


def with_gap(kernel: Kernel) -> Kernel:
    """Where the search for two sources starts: unrelated, so that the labels decide the sign of ρ."""
    return replace(kernel, rho=0.0, gap_variance=4.0, gap_length=1.0, gap_offset=1.0)


def draw_starts(settings: Sequence[KernelField], seed: int) -> np.ndarray:
    """Points from the prior, within the bounds and on their scale: (draws, settings)."""
    centre, spread, low, high = np.array([(s.centre, s.spread, s.low, s.high) for s in settings]).T
    return np.random.default_rng(seed).normal(centre, spread, (_DRAWS, len(settings))).clip(low, high)


class Search:
    """Maximises log Z + log prior over `settings`, with the rest of the kernel as it is in `start`."""

    def __init__(self, evidence: Evidence, start: Kernel, settings: Sequence[KernelField]) -> None:
        self._evidence, self._start, self._settings = evidence, start, settings
        values = [float(getattr(start, s.name)) for s in settings]
        self._origin = np.array(
            [v if s.signed else math.log(v) for s, v in zip(settings, values, strict=True)]
        )

    def refine(self) -> Kernel:
        """Climb from the start alone."""
        return self._settled(self._climb(self._origin)[1])

    def with_restarts(self, seed: int) -> Kernel:
        """Also climb from the best few of some random points, which take the first climb's sign of ρ."""
        first = self._climb(self._origin)
        starts = draw_starts(self._settings, seed)
        starts = np.where([s.signed for s in self._settings], np.copysign(starts, first[1]), starts)
        best = sorted(starts, key=lambda point: self._loss(torch.tensor(point)).item())[:_RESTARTS]
        return self._settled(min([first, *map(self._climb, best)], key=lambda found: found[0])[1])

    def _values(self, point: Tensor) -> dict[str, Tensor]:
        return {s.name: v if s.signed else v.exp() for s, v in zip(self._settings, point, strict=True)}

    def _settled(self, point: np.ndarray) -> Kernel:
        values: dict = {name: value.item() for name, value in self._values(torch.tensor(point)).items()}
        return replace(self._start, **values)

    def _loss(self, point: Tensor) -> Tensor:
        values: dict = self._values(point)
        penalty = sum(((v - s.centre) / s.spread) ** 2 for s, v in zip(self._settings, point, strict=True))
        return penalty / 2 - self._evidence(replace(self._start, **values))

    def _loss_and_slope(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            at = torch.tensor(point, requires_grad=True)
            loss = self._loss(at)
            return loss.item(), torch.autograd.grad(loss, at)[0].numpy()

    def _climb(self, start: np.ndarray) -> tuple[float, np.ndarray]:
        """L-BFGS-B's first step is the gradient itself, so the loss is scaled to make that step short."""
        first = self._loss_and_slope(start)
        scale = max(float(np.linalg.norm(first[1])), 1.0)

        def scaled(point: np.ndarray) -> tuple[float, np.ndarray]:
            loss, slope = first if np.array_equal(point, start) else self._loss_and_slope(point)
            return (loss - first[0]) / scale, slope / scale

        limits = {"ftol": _LEAST_GAIN / scale, "gtol": 5 * _LEAST_GAIN / scale, "maxfun": _MOST_EVALUATIONS}
        bounds = [(s.low, s.high) for s in self._settings]
        found = optimize.minimize(scaled, start, jac=True, method="L-BFGS-B", bounds=bounds, options=limits)
        return first[0] + found.fun * scale, found.x
