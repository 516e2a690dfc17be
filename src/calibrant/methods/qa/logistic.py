"""Ridge logistic regression of "this answer is right" on some numbers."""

import torch
from torch import Tensor
from torch.nn import functional as F

from calibrant.core.optimise import minimise


def softened(right: Tensor) -> Tensor:
    """Platt's targets, (n₊ + 1)/(n₊ + 2) and 1/(n₋ + 2), which keep a fit finite when all answers agree."""
    hits = right.double().sum()
    return torch.where(right, (hits + 1) / (hits + 2), 1 / (len(right) - hits + 2))


def standardiser(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and standard deviation. A constant column gets an infinite one, and so no weight."""
    scale, centre = torch.std_mean(features, 0, correction=0)
    return centre, scale.masked_fill(scale < 1e-6, torch.inf)


def fit_logistic(
    features: Tensor, right: Tensor, penalty: Tensor | float, offset: Tensor | float = 0.0
) -> tuple[Tensor, float]:
    """Weights on the raw features, and a bias, that minimise Σ loss(offset + w·x̃ + b) + Σ penalty · w²/2.

    x̃ is the standardised features. `penalty` is one number, or one for each feature.
    """
    centre, scale = standardiser(features)
    design, targets = (features - centre) / scale, softened(right).to(features.dtype)
    penalties = F.pad(torch.as_tensor(penalty).to(design).expand(design.shape[1]), (0, 1))
    curvature = penalties + len(design) / 6

    def objective(point: Tensor) -> tuple[float, Tensor]:
        logits = design @ point[:-1] + point[-1] + offset
        loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        residual = logits.sigmoid() - targets
        gradient = torch.cat([residual @ design, residual.sum()[None]]) + penalties * point
        return float(loss + penalties @ point.square() / 2), gradient

    tolerance = 1e-9 if features.dtype == torch.float64 else 1e-2
    start = torch.zeros_like(penalties)
    point = minimise(objective, start, precondition=lambda g: g / curvature, tolerance=tolerance).point
    weights = (point[:-1] / scale).double()
    return weights, float(point[-1] - weights @ centre.double())
