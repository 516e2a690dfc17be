"""One set of resamples for every metric and method, applied to sums rather than rows."""

from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

Array = NDArray[Any]

TAILS = (0.025, 0.975)
_MAX_BLOCKS = 1024
_CHUNK = 2**21  # values summed at a time


class Estimate(TypedDict):
    """A value and its 95% interval. What is undefined is None, never NaN."""

    value: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Statistic:
    """A metric on the rows as they are, `draws[0]`, and on each resample. NaN marks where it is undefined.

    `bounds` replaces the percentile interval of the resamples.
    """

    draws: Array
    bounds: tuple[float, float] | None = None

    def estimate(self) -> Estimate:
        value, resampled = float(self.draws[0]), self.draws[1:]
        resampled = resampled[np.isfinite(resampled)]
        if not np.isfinite(value):
            return Estimate(value=None, low=None, high=None)
        if not len(resampled):
            return Estimate(value=value, low=None, high=None)
        low, high = self.bounds or np.quantile(resampled, TAILS)
        return Estimate(value=value, low=min(float(low), value), high=max(float(high), value))


class Bootstrap:
    """Resamples whole groups of rows with replacement.

    Beyond 1,024 groups, they are dealt at random into 1,024 blocks, and the blocks are resampled. Blocks are
    independent as groups are, so the intervals stay valid, and the weights take 8 MB for any number of rows.
    A single group says nothing about noise, and gets no resamples.
    """

    def __init__(self, groups: Array, seed: int, resamples: int) -> None:
        rng = np.random.default_rng(seed % 2**64)
        names, members = np.unique(groups, return_inverse=True)
        blocks = min(len(names), _MAX_BLOCKS)
        self._block = (rng.permutation(len(names)) % blocks)[members]
        counts = rng.multinomial(blocks, np.full(blocks, 1 / blocks), resamples if blocks > 1 else 0)
        self._weights = np.ascontiguousarray(np.vstack([np.ones(blocks), counts]).T)
        self.rows = self.totals(np.ones(len(groups)))[:, 0]

    def totals(self, values: Array, cells: Array | None = None, size: int = 1) -> Array:
        """Sum `values`, (rows, ...), into their `cells`, numbered below `size`: (1 + resamples, size)."""
        values = values.reshape(len(values), -1)
        cells = np.broadcast_to(0, values.shape) if cells is None else cells.reshape(values.shape)
        sums = np.zeros(len(self._weights) * size)
        step = max(1, _CHUNK // values.shape[1])
        for start in range(0, len(values), step):
            rows = slice(start, start + step)
            index = self._block[rows, None] * size + cells[rows]
            sums += np.bincount(index.ravel(), values[rows].ravel(), len(sums))
        return (sparse.csr_array(sums.reshape(-1, size)).T @ self._weights).T

    def mean(self, values: Array) -> Array:
        """The mean of one value for each row: (1 + resamples,)."""
        return self.totals(values)[:, 0] / self.rows


def as_array(values: Tensor | Array) -> Array:
    """Float64 NumPy values, from any device and precision."""
    return torch.as_tensor(values).detach().cpu().double().numpy()


def ratio(numerator: Array, denominator: Array) -> Array:
    """The quotient, or NaN where the denominator is 0."""
    return numerator / np.where(denominator == 0, np.nan, denominator)
