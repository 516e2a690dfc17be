"""L-BFGS for the smooth, mostly convex fits that all methods share.

Callers supply closed-form gradients and a preconditioner, which is where the speed comes from. Unlike
`torch.optim.LBFGS`, it never accepts a worse point and it says whether it converged.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Objective = Callable[[Tensor], tuple[float, Tensor]]
"""A point's value and gradient."""

_HISTORY = 10
_BACKTRACKS = 25


@dataclass(frozen=True)
class Minimum:
    point: Tensor
    value: float
    steps: int
    converged: bool


def minimise(
    objective: Objective,
    start: Tensor,
    *,
    precondition: Callable[[Tensor], Tensor] = lambda gradient: gradient,
    tolerance: float = 1e-9,
    max_steps: int = 500,
) -> Minimum:
    """Descend from `start` until two steps running expect to gain less than `tolerance`, in the objective's units.

    `precondition` multiplies by an approximate inverse Hessian. The recursion is that of Nocedal and Wright,
    Numerical Optimization, algorithm 7.4, with a backtracking line search.
    """
    point = start
    value, gradient = objective(point)
    scaled = precondition(gradient)
    history: deque[_Pair] = deque(maxlen=_HISTORY)
    calm = 0
    for step in range(max_steps):
        direction = _direction(gradient, scaled, history)
        slope = _dot(gradient, direction)
        calm = calm + 1 if -slope / 2 < tolerance else 0
        if calm == 2 or slope == 0:
            return Minimum(point, value, step, True)
        length = 1.0
        for _ in range(1 if calm else _BACKTRACKS):
            trial = torch.add(point, direction, alpha=length)
            trial_value, trial_gradient = objective(trial)
            if trial_value <= value + 1e-4 * length * slope:
                break
            parabola = -slope * length / (2 * (trial_value - value - slope * length))
            length *= min(0.5, parabola) if parabola > 0.1 else 0.1
        else:  # Rounding hides any further gain.
            resolution = 100 * torch.finfo(point.dtype).eps * abs(value)
            return Minimum(point, value, step, -slope / 2 < max(tolerance, resolution))
        trial_scaled = precondition(trial_gradient)
        move, change = trial - point, trial_gradient - gradient
        if (curvature := _dot(move, change)) > 0:
            history.append(_Pair(move, change, trial_scaled - scaled, curvature))
        point, value, gradient, scaled = trial, trial_value, trial_gradient, trial_scaled
    return Minimum(point, value, max_steps, False)


@dataclass(frozen=True)
class _Pair:
    move: Tensor
    change: Tensor
    scaled_change: Tensor
    curvature: float


def _dot(a: Tensor, b: Tensor) -> float:
    return torch.dot(a.reshape(-1), b.reshape(-1)).item()


def _direction(gradient: Tensor, scaled: Tensor, history: deque[_Pair]) -> Tensor:
    """The two-loop recursion. The preconditioner is linear, so stored products stand in for a new one."""
    residual, direction, weights = gradient.clone(), scaled.clone(), []
    for pair in reversed(history):
        weights.append(_dot(pair.move, residual) / pair.curvature)
        residual.sub_(pair.change, alpha=weights[-1])
        direction.sub_(pair.scaled_change, alpha=weights[-1])
    if history and (size := _dot(history[-1].change, history[-1].scaled_change)) > 0:
        direction *= history[-1].curvature / size
    for pair, weight in zip(history, reversed(weights), strict=True):
        direction.add_(pair.move, alpha=weight - _dot(pair.change, direction) / pair.curvature)
    return direction.neg_()
