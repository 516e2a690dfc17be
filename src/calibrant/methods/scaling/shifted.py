"""A temperature with an offset for each class (Alexandari et al. 2020). For two classes it is Platt's map."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special


@dataclass(frozen=True)
class Shifted:
    """softmax(scale · z + offsets), for scores z with a column for each class."""

    scale: float
    offsets: np.ndarray

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        return special.softmax(self.scale * scores + self.offsets, 1)


def fit_shifted(scores: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> Shifted:
    """Minimise the weighted NLL. Nothing is penalised, so each class gets the share that it has.

    Platt's targets keep the fit finite: a class of weight n gives 1/(n + 2) of each row to the other classes.
    """
    own = np.eye(scores.shape[1])[codes]
    doubt = 1 / ((weights @ own)[codes, None] + 2)
    targets = own * (1 - doubt) + (1 - own) * doubt / (scores.shape[1] - 1)
    shares = weights / weights.sum()
    centre = shares @ scores
    centred = scores - centre - (scores - centre).mean(1, keepdims=True)
    spread = np.sqrt(shares @ np.square(centred).mean(1)) or 1.0

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax(point[0] / spread * centred + point[1:], 1)
        residuals = (np.exp(logs) - targets) * shares[:, None]
        return -shares @ (targets * logs).sum(1), np.r_[
            (residuals * centred).sum() / spread, residuals.sum(0)
        ]

    start = np.r_[0.0, np.log(shares @ targets)]
    bounds = [(0, None)] + [(None, None)] * scores.shape[1]
    limits = {"ftol": 1e-13, "gtol": 1e-9}
    best = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=limits).x
    return Shifted(best[0] / spread, best[1:] - best[0] / spread * centre)
