"""Fit the scale on a propagated variance, together with a scale on the logits."""

import math
from collections.abc import Callable

import numpy as np
import scipy.optimize
from torch import Tensor

from calibrant.core.likelihood import Gaussian, Likelihood

# The typical variance that a scale may give, against the likelihood's own. The floor keeps an epistemic part
# on a calibrated model, where NLL alone would erase it.
_LEAST, _MOST = math.log(1e-2), math.log(1e3)
_REACH = 3.0  # of the log sharpness, either side of temperature scaling's


def unit_scale(likelihood: Likelihood, variance: Tensor, sharpness: float = 1.0) -> float:
    """The scale that brings the median variance to 1 in sharpened logits, or to a regressor's noise."""
    per_unit = 1 / likelihood.noise if isinstance(likelihood, Gaussian) else sharpness**2
    relative = variance.double() * per_unit
    positive = relative[relative > 0]
    return 1 / positive.median().item() if len(positive) else 1.0


def fit_scales(
    loss: Callable[[float, float], float], likelihood: Likelihood, variance: Tensor, sharpness: float
) -> tuple[float, float]:
    """The scale on `variance` and the sharpness with the least `loss`. `sharpness` is temperature scaling's."""
    unit = unit_scale(likelihood, variance, sharpness)

    def scales(point: np.ndarray) -> tuple[float, float]:
        return unit * math.exp(point[0]), sharpness * math.exp(point[1])

    def objective(point: np.ndarray) -> float:
        return loss(*scales(point))

    # A regressor's noise must be free to shrink by as much as the variance takes over from it.
    sharpest = _REACH + _MOST * isinstance(likelihood, Gaussian)
    bounds, options = [(_LEAST, _MOST), (-_REACH, sharpest)], {"ftol": 1e-8, "eps": 1e-6, "maxiter": 40}
    best = scipy.optimize.minimize(objective, np.zeros(2), method="L-BFGS-B", bounds=bounds, options=options)
    nearly_a_temperature = np.array([_LEAST, 0.0])
    return scales(min((best.x, nearly_a_temperature), key=objective))
