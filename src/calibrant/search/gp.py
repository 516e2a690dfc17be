"""scikit-learn's Gaussian processes, with hyperparameters at the mode of their posterior."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.optimize import minimize
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct, Kernel, Matern, WhiteKernel

JITTER = 1e-4
# Each is the median and the deviation of the logarithm. Without a prior, lengthscales collapse on a few points.
_LENGTHSCALE, _SIGNAL, _SLOPE, _NOISE = (1.0, 0.75), (1.0, 1.5), (0.5, 1.5), (0.01, 0.5)
_FITTED_ROWS = 80
_ITERATIONS = 12


@dataclass(frozen=True)
class Process:
    """The posterior given y at x, (rows, dimensions). The prior mean is `level`, and x counts from `origin`."""

    kernel: Kernel
    noise: float
    x: np.ndarray
    y: np.ndarray
    origin: np.ndarray
    level: float

    @cached_property
    def _fitted(self) -> GaussianProcessRegressor:
        regressor = GaussianProcessRegressor(self.kernel, alpha=self.noise + JITTER, optimizer=None)
        return regressor.fit(self.x - self.origin, self.y - self.level)

    def mean(self, x: np.ndarray) -> np.ndarray:
        return self.level + self._fitted.predict(x - self.origin)

    def deviation(self, x: np.ndarray) -> np.ndarray:
        """Of the latent function, without the noise."""
        return np.maximum(self._fitted.predict(x - self.origin, return_std=True)[1], 1e-6)

    def imagine(self, x: np.ndarray, generator: np.random.Generator) -> Self:
        """The posterior after also seeing one joint draw of the function at x (Thompson sampling)."""
        mean, covariance = self._fitted.predict(x - self.origin, return_cov=True)
        drawn = generator.multivariate_normal(
            self.level + mean, covariance + JITTER * np.eye(len(x)), method="cholesky"
        )
        return replace(self, x=np.concatenate([self.x, x]), y=np.concatenate([self.y, drawn]))


def fit_process(x: np.ndarray, y: np.ndarray, *, smooth: bool = False) -> Process:
    """A Matérn 3/2 kernel plus a linear one, or a squared exponential alone if `smooth`.

    Every row is conditioned on, but an even sample of them chooses the hyperparameters, to bound the time.
    """
    origin, level, ones = x.mean(0), float(y.mean()), np.ones(x.shape[1])
    kernel = ConstantKernel() * (RBF(ones) if smooth else Matern(ones, nu=1.5))
    priors = [_SIGNAL, *[_LENGTHSCALE] * len(ones)]  # in the order of the kernel's `theta`
    if not smooth:
        kernel, priors = kernel + ConstantKernel() * DotProduct(0, "fixed"), [*priors, _SLOPE]
    medians, spread = np.array([*priors, _NOISE]).T
    centre = np.log(medians)
    rows = np.linspace(0, len(x) - 1, min(len(x), _FITTED_ROWS)).round().astype(int)
    sample = GaussianProcessRegressor(kernel + WhiteKernel(), alpha=JITTER, optimizer=None)
    sample.fit(x[rows] - origin, y[rows] - level)
    constant = len(rows) * np.log(2 * np.pi) / 2  # Left out, since `ftol` is relative.

    def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
        evidence, slope = sample.log_marginal_likelihood(logs, eval_gradient=True, clone_kernel=False)
        z = (logs - centre) / spread
        return z @ z / 2 - evidence - constant, z / spread - slope

    bounds, options = np.stack([centre - 7, centre + 7], 1), {"maxiter": _ITERATIONS, "ftol": 1e-4}
    best = minimize(objective, centre, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    return Process(kernel.clone_with_theta(best[:-1]), np.exp(best[-1]), x, y, origin, level)
