"""The lasso on pseudo-outcomes, desparsified (Chakrabortty et al. 2019; van de Geer et al. 2014).

    θ̃ = θ̂ + Ω mean(Ψr),    Cov θ̃ = Ω Σ(Ψr)(Ψr)ᵀ Ωᵀ / n²

Ψ = (1, x), r = Ỹ − g(Ψᵀθ̂), and Ω stands in for the inverse of the Hessian mean(g′ΨΨᵀ). The logistic case is our
extension of the paper's.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse

from calibrant.commands.audit_errors.estimation.lasso import (
    Loss,
    cross_validate,
    fit_lasso,
    in_play,
    quadratic_lasso,
)
from calibrant.commands.audit_errors.estimation.matrices import (
    Matrix,
    dense,
    moments,
    scale_rows,
    side_by_side,
    standardised,
)

_ROWS_A_FEATURE = 10  # with fewer, the exact inverse is too noisy
_LEAST_EIGENVALUE = 1e-6
_MOST_STEPS = 50


@dataclass(frozen=True)
class Regression:
    """Each array has the intercept first. A constant feature has slope 0 and infinite errors.

    `errors` are the sandwich standard errors. `pooled_errors` assume that the residuals' spread follows g′.
    """

    lasso: np.ndarray
    debiased: np.ndarray
    errors: np.ndarray
    pooled_errors: np.ndarray
    penalty: float


def regress(
    x: Matrix, y: np.ndarray, loss: Loss, folds: np.ndarray, groups: np.ndarray, penalty: float | None = None
) -> Regression:
    """`penalty` applies to standardised features. Rows of a group may be dependent. Raises `Diverged`."""
    (x, centre, scale), rows = standardised(x), len(y)
    ones = np.ones(rows)
    if penalty is None:
        penalty = cross_validate(x, y, loss, folds, ones)[0]
    line = fit_lasso(x, y, loss, penalty, ones)
    residual, curvature = y - loss.mean(line(x)), loss.curvature(line(x))

    design = side_by_side(ones[:, None], x)
    mean, hessian = moments(x, curvature / rows)
    varies = np.isfinite(scale)
    inverse = np.zeros_like(hessian)
    inverse[np.ix_(varies, varies)] = _approximate_inverse(hessian[np.ix_(varies, varies)], rows)
    slope_rows = np.column_stack([-inverse @ mean, inverse])
    first_row = np.eye(1, design.shape[1])[0] / curvature.mean() - mean @ slope_rows

    def unscaled(values: np.ndarray) -> np.ndarray:
        slopes = (values[1:].T / scale).T
        return np.concatenate([[values[0] - centre @ slopes], slopes])

    omega = unscaled(np.vstack([first_row, slope_rows]))

    def spread(scores: Matrix) -> np.ndarray:
        variance = ((omega @ dense(scores.T @ scores)) * omega).sum(1).clip(0)
        return np.where(np.append(True, varies), np.sqrt(variance) / rows, np.inf)

    by_group = sparse.csr_array((residual, (np.unique(groups, return_inverse=True)[1], np.arange(rows))))
    pooled = np.sqrt(curvature * (residual @ residual) / curvature.sum())
    lasso = unscaled(np.append(line.intercept, line.slopes))
    debiased = lasso + omega @ (design.T @ residual) / rows
    return Regression(lasso, debiased, spread(by_group @ design), spread(scale_rows(design, pooled)), penalty)


def _approximate_inverse(hessian: np.ndarray, rows: int) -> np.ndarray:
    """The exact inverse if the rows far outnumber the features and none repeats others. Otherwise nodewise."""
    size, scale = len(hessian), np.sqrt(np.diag(hessian))
    correlation = hessian / np.outer(scale, scale)
    if not size:
        return hessian
    if size * _ROWS_A_FEATURE <= rows and linalg.eigvalsh(correlation)[0] > _LEAST_EIGENVALUE:
        return linalg.inv(correlation) / np.outer(scale, scale)
    return nodewise(correlation, np.sqrt(np.log(max(size, 2)) / rows))[0] / np.outer(scale, scale)


def nodewise(correlation: np.ndarray, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Ω from a lasso γⱼ of each feature on the rest, and the penalties λⱼ.

    Row j is (1, −γⱼ)/τⱼ², with τⱼ² = mean(residual²) + λⱼ‖γⱼ‖₁. Where the paper cross-validates each λⱼ, this
    takes `rate` times the τⱼ of a first fit, after the scaled lasso (Sun and Zhang 2012).
    """
    size = len(correlation)
    inverse, penalties = np.empty((size, size)), np.empty(size)
    for node, target in enumerate(correlation):
        gamma, tau_squared = np.zeros(size), 1.0
        for _ in range(2):
            penalties[node] = penalty = rate * np.sqrt(tau_squared)
            for _ in range(_MOST_STEPS):
                used = np.flatnonzero(gamma)
                gradient = gamma[used] @ correlation[used] - target
                gradient[node] = 0
                chosen, breach = in_play(gamma, gradient, penalty)
                if breach < 1e-3 * penalty:
                    break
                gram = correlation[np.ix_(chosen, chosen)]
                gamma[chosen] = quadratic_lasso(gram, target[chosen], penalty, gamma[chosen])
            tau_squared = 1 - target @ gamma  # the same τ², by the optimality conditions
        gamma[node] = -1
        inverse[node] = -gamma / tau_squared
    return inverse, penalties
