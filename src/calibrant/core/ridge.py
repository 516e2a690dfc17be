"""Ridge regression under any likelihood: linear, logistic or multinomial."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from calibrant.core.encoded import with_intercept
from calibrant.core.likelihood import Likelihood
from calibrant.core.optimise import minimise

_MOST_TO_INVERT = 1100  # features; the inverse is cubic in them


def softened(right: Tensor) -> Tensor:
    """Platt's targets, (n₊ + 1)/(n₊ + 2) and 1/(n₋ + 2), which keep a fit finite when all outcomes agree."""
    hits = right.double().sum(0)
    return torch.where(right, (hits + 1) / (hits + 2), 1 / (len(right) - hits + 2))


def standardiser(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and standard deviation. A constant column gets an infinite one, and so no weight."""
    scale, centre = torch.std_mean(features, 0, correction=0)
    return centre, scale.masked_fill(scale < 1e-6, torch.inf)


def fit_ridge(
    likelihood: Likelihood,
    features: Tensor,
    dense: Tensor,
    penalty: Tensor | float,
    *,
    bias_penalty: float = 0.0,
    offset: Tensor | float = 0.0,
    start: Tensor | None = None,
    tolerance: float | None = None,
) -> Tensor:
    """Minimise Σ loss(offset + Wx̃ + b, y) + Σ penalty · W²/2 + bias_penalty · b²/2, in the dtype of `features`.

    x̃ is the standardised features, and y is `dense`, (rows, width). `penalty` is one number, or one for each
    feature. The result is a float64 (width, features + 1) matrix on the raw features, with the bias last. So is
    `start`. `tolerance` is in nats, summed over the rows.
    """
    centre, scale = standardiser(features)
    design, dense = with_intercept((features - centre) / scale), dense.to(features.dtype)
    penalties = F.pad(torch.as_tensor(penalty).to(design).expand(len(scale)), (0, 1), value=bias_penalty)

    def objective(weights: Tensor) -> tuple[float, Tensor]:
        logits = design @ weights.T + offset
        loss = likelihood.loss(logits, dense).sum(dtype=torch.float64) + (penalties * weights**2).sum() / 2
        return loss.item(), likelihood.gradient(logits, dense).T @ design + penalties * weights

    point = design.new_zeros(dense.shape[1], design.shape[1])
    if start is not None:
        point[:, :-1] = start[:, :-1] * scale.nan_to_num(posinf=0)
        point[:, -1] = start[:, -1] + start[:, :-1] @ centre.to(start)
    if tolerance is None:
        tolerance = 1e-9 if features.dtype == torch.float64 else 1e-2
    curvature = likelihood.hessian_diagonal(design @ point.T + offset).mean().clamp_min(1e-6).item()
    precondition = _preconditioner(design, curvature, penalties)
    point = minimise(objective, point, precondition=precondition, tolerance=tolerance).point.double()
    slopes = point[:, :-1] / scale
    return torch.cat([slopes, point[:, -1:] - slopes @ centre.double()[:, None]], 1)


def _preconditioner(design: Tensor, curvature: float, penalties: Tensor) -> Callable[[Tensor], Tensor]:
    """The inverse Hessian if each logit's loss had this `curvature`, or its diagonal for a wide design."""
    if design.shape[1] > min(len(design), _MOST_TO_INVERT):
        return lambda gradient: gradient / (curvature * len(design) + penalties)
    inverse = (curvature * (design.T @ design).double() + penalties.diag()).inverse().to(design)
    return lambda gradient: gradient @ inverse
