"""The lasso for squared and logistic loss, with targets that may lie outside [0, 1].

    minimise  mean(G(η) − yη) + λ‖β‖₁,   η = b + xβ

G is η²/2 or softplus. No library takes such targets with the second, so this takes proximal Newton steps on the
features in play, and scikit-learn solves each step.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import lasso_path

from calibrant.commands.audit_errors.estimation.matrices import Matrix, dense, moments

_MOST_STEPS = 60
_MOST_NEW_FEATURES = 200
_DENSE_WORK = 10**7  # multiply-adds that cost less than the set-up of a sparse product
_TOLERANCE = 1e-5  # of the optimality conditions, relative to the targets' spread
_PATH = np.geomspace(1, 1e-3, 25)
_PATIENCE = 2


@dataclass(frozen=True)
class Loss:
    """G, its slope g (the mean), the slope of g, and the inverse of g."""

    cumulant: Callable[[np.ndarray], np.ndarray]
    mean: Callable[[np.ndarray], np.ndarray]
    curvature: Callable[[np.ndarray], np.ndarray]
    link: Callable[[float], float]

    def of(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.cumulant(eta) - y * eta


SQUARED = Loss(lambda eta: eta**2 / 2, lambda eta: eta, np.ones_like, float)
LOGISTIC = Loss(
    lambda eta: np.logaddexp(0, eta),
    special.expit,
    lambda eta: np.maximum(special.expit(eta) * special.expit(-eta), 1e-10),
    lambda mean: float(special.logit(np.clip(mean, 1e-6, 1 - 1e-6))),
)
LOSSES = {"squared": SQUARED, "logistic": LOGISTIC}


class Diverged(ArithmeticError):
    """The penalty is too weak for the objective to have a minimum."""


@dataclass(frozen=True)
class Line:
    intercept: float
    slopes: np.ndarray

    def __call__(self, x: Matrix) -> np.ndarray:
        return self.intercept + x @ self.slopes


def quadratic_lasso(gram: np.ndarray, target: np.ndarray, penalty: float, start: np.ndarray) -> np.ndarray:
    """argmin βᵀGβ/2 − tᵀβ + λ‖β‖₁, posed as least squares on the Cholesky factor of G."""
    size = len(target)
    if not size:
        return start
    root = linalg.cholesky(gram + 1e-9 * (np.trace(gram) / size + 1e-12) * np.eye(size), check_finite=False)
    x, y = np.asfortranarray(root), linalg.solve_triangular(root, target, trans="T", check_finite=False)
    options = {"coef_init": start.copy(), "precompute": False, "check_input": False, "tol": 1e-9}
    with warnings.catch_warnings(), config_context(skip_parameter_validation=True):
        warnings.simplefilter("ignore", ConvergenceWarning)  # The callers check optimality themselves.
        return lasso_path(x, y, alphas=[penalty / size], **options)[1][:, 0]


def in_play(slopes: np.ndarray, gradient: np.ndarray, penalty: float) -> tuple[np.ndarray, float]:
    """The features that are in use or most want to be, and the worst breach of the optimality conditions."""
    used = slopes != 0
    breach = np.where(used, np.abs(gradient + penalty * np.sign(slopes)), np.abs(gradient) - penalty)
    keenest = np.argsort(np.where(used, np.inf, -breach))[:_MOST_NEW_FEATURES]
    used[keenest[breach[keenest] > 0]] = True
    return np.flatnonzero(used), float(breach.max(initial=0))


def fit_lasso(
    x: Matrix, y: np.ndarray, loss: Loss, penalty: float, weights: np.ndarray, start: Line | None = None
) -> Line:
    """`weights` are the rows' shares of the mean, in any unit. Raises `Diverged`."""
    weights = weights / weights.sum()
    line = start or _flat(x, y, loss, weights)
    spread = np.sqrt(weights @ (y - weights @ y) ** 2)
    if not spread > 1e-12 * np.abs(y).max():
        return _flat(x, y, loss, weights)
    eta = line(x)
    for _ in range(_MOST_STEPS):
        size = penalty * np.abs(line.slopes).sum()
        # Far along the ray through this point, the objective changes at this rate.
        if loss is LOGISTIC and weights @ (np.maximum(eta, 0) - y * eta) + size < -1e-12:
            raise Diverged
        residual = weights * (loss.mean(eta) - y)
        gradient = x.T @ residual
        chosen, breach = in_play(line.slopes, gradient, penalty)
        if max(breach, abs(residual.sum())) < _TOLERANCE * spread:
            break
        part, old, curvature = x[:, chosen], line.slopes[chosen], weights * loss.curvature(eta)
        part = dense(part) if len(y) * len(chosen) ** 2 < _DENSE_WORK else part
        centre, gram = moments(part, curvature)
        target = gram @ old - gradient[chosen] + centre * residual.sum()
        step = quadratic_lasso(gram, target, penalty, old) - old
        shift = -residual.sum() / curvature.sum() - centre @ step
        change, before, length = shift + part @ step, weights @ loss.of(eta, y) + size, 1.0
        while length > 1e-6 and (
            weights @ loss.of(eta + length * change, y) + penalty * np.abs(old + length * step).sum()
            > before + 1e-13 * abs(before)
        ):
            length /= 2
        slopes = np.zeros_like(line.slopes)
        slopes[chosen] = old + length * step
        line, eta = Line(line.intercept + length * shift, slopes), eta + length * change
        if length * np.abs(change).max() < _TOLERANCE * spread:  # as close as the inner solver gets
            break
    return line


def cross_validate(
    x: Matrix, y: np.ndarray, loss: Loss, folds: np.ndarray, weights: np.ndarray
) -> tuple[float, dict[int, Line]]:
    """The penalty of least held-out loss, and the line fitted at it without each fold.

    The path runs down from the penalty that keeps every feature out, until the loss rises or a fit diverges.
    """
    others = {int(fold): weights * (folds != fold) for fold in np.unique(folds)}
    lines = {fold: _flat(x, y, loss, share / share.sum()) for fold, share in others.items()}
    share = weights / weights.sum()
    strongest = float(np.abs(x.T @ (share * (y - share @ y))).max(initial=0))
    best, least, worse = (strongest, lines), np.inf, 0
    for step, penalty in enumerate(strongest * _PATH):
        try:
            lines = {f: fit_lasso(x, y, loss, penalty, others[f], lines[f]) for f in lines} if step else lines
        except Diverged:
            break
        held_out = sum((weights - others[fold]) @ loss.of(line(x), y) for fold, line in lines.items())
        if held_out < least:
            best, least, worse = (float(penalty), lines), held_out, 0
        elif (worse := worse + 1) == _PATIENCE:
            break
    return best


def _flat(x: Matrix, y: np.ndarray, loss: Loss, shares: np.ndarray) -> Line:
    return Line(loss.link(shares @ y), np.zeros(x.shape[1]))
