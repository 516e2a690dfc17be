"""One set of resamples for every metric and method, applied to sums rather than rows."""

import copy
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse, special
from torch import Tensor

Array = NDArray[Any]
Span = tuple[float, float]

TAILS = (0.025, 0.975)
SHARE = (0.0, 1.0)
_ANY = (-np.inf, np.inf)
_MAX_BLOCKS = 1024
_MANY_ERRORS = 10
_CHUNK = 2**21  # values summed at a time


class Estimate(TypedDict):
    """A value and its 95% interval. What is undefined is None, never NaN."""

    value: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Statistic:
    """A metric on the rows as they are, `draws[0]`, and on each resample. NaN marks where it is undefined.

    `stretch` allows for few groups. `unseen` is how far down and up the truth could lie because of a kind of
    row that the sample happens to lack. `bounds` replaces the interval that follows from those.
    """

    draws: Array
    stretch: float = 1.0
    limits: Span = _ANY
    unseen: Span = (0.0, 0.0)
    paired: bool = False
    """Whether an unseen row would move every method's value the same way."""
    bounds: Span | None = None

    def estimate(self) -> Estimate:
        value, resampled = float(self.draws[0]), self.draws[1:]
        resampled = resampled[np.isfinite(resampled)]
        if not np.isfinite(value):
            return Estimate(value=None, low=None, high=None)
        if not len(resampled):
            return Estimate(value=value, low=None, high=None)
        low, high = self.bounds or (
            value - max(self.stretch * _reach(value - resampled), self.unseen[0]),
            value + max(self.stretch * _reach(resampled - value), self.unseen[1]),
        )
        low, high = np.clip((low, high), *self.limits)
        return Estimate(value=value, low=min(float(low), value), high=max(float(high), value))

    def minus(self, other: "Statistic") -> "Statistic":
        """The paired difference. It has no interval if the two are not set by their resamples alone."""
        draws = self.draws - other.draws
        if self.bounds is not None:
            return Statistic(draws[:1])
        down, up = self.unseen[0] + other.unseen[1], self.unseen[1] + other.unseen[0]
        if self.paired and other.paired:
            moves = other.unseen[0] - self.unseen[0], self.unseen[1] - other.unseen[1]
            down, up = -min(*moves, 0), max(*moves, 0)
        limits = self.limits[0] - other.limits[1], self.limits[1] - other.limits[0]
        return Statistic(draws, self.stretch, limits, (down, up))


def _reach(moves: Array) -> float:
    """How far above the value the truth may lie, given the resamples' `moves` from it.

    Percentiles fall short where a few rows make up the tail. κ₃/κ₂ is the step that one such row makes, and
    with it this gives the exact Poisson bound for a count, and the bootstrap-t's for a large sample. The reach
    also spans the bias that the resamples show.
    """
    centred = moves - moves.mean()
    if not (variance := np.mean(centred**2)) > 0:
        return max(-float(moves.mean()), 0.0)
    step = max(np.mean(centred**3) / variance, 0)
    half = np.quantile(centred, TAILS[1])
    # With few groups the percentile is cut short, since no resample passes the most extreme group.
    half = max(half, min(special.ndtri(TAILS[1]) * np.sqrt(variance), 1.5 * half))
    return float(step + np.hypot(half, (-np.log(TAILS[0]) - 1) * step) + max(-moves.mean(), 0))


def unseen_share(rows: Any) -> Any:
    """The largest share of a population that so many independent rows could well have missed."""
    return 1 - TAILS[0] ** (1 / rows)


def student_stretch(groups: float) -> float:
    """Student's half-width for a mean of this many groups, as a multiple of the normal one."""
    freedom = max(groups - 1, 1)
    return float(special.stdtrit(freedom, TAILS[1]) / special.ndtri(TAILS[1]) * np.sqrt(1 + 1 / freedom))


def effective_count(sizes: Array) -> float:
    """Kish's (Σs)²/Σs²: how many groups of one size these are worth."""
    return float(sizes.sum() ** 2 / (sizes @ sizes))


def design_effect(values: Array, groups: Array) -> float:
    """How many rows are worth one independent row, from how alike the ranks of `values` are within `groups`."""
    _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[level] - len(values) / 2
    most, totals = len(values) / effective_count(np.bincount(groups)), np.bincount(groups, ranks)
    return float(np.clip(totals @ totals / (ranks @ ranks), 1, most)) if len(counts) > 1 else most


class Bootstrap:
    """Resamples whole groups of rows with replacement.

    Beyond 1,024 groups, they are dealt at random into 1,024 blocks, and the blocks are resampled. Blocks are
    independent as groups are, so the intervals stay valid, and the weights take 8 MB for any number of rows.
    A single group says nothing about noise, and gets no resamples. `worth` is the number of independent rows
    that one row counts as.
    """

    def __init__(self, groups: Array, seed: int, resamples: int) -> None:
        rng = np.random.default_rng(seed % 2**64)
        names, members = np.unique(groups, return_inverse=True)
        blocks = min(len(names), _MAX_BLOCKS)
        self._block = (rng.permutation(len(names)) % blocks)[members]
        counts = rng.multinomial(blocks, np.full(blocks, 1 / blocks), resamples if blocks > 1 else 0)
        self._weights = np.ascontiguousarray(np.vstack([np.ones(blocks), counts]).T)
        self.rows = self.totals(np.ones(len(groups)))[:, 0]
        self._members, effective = members, effective_count(np.bincount(members))
        self.stretch, self.worth = student_stretch(effective), effective / len(groups)

    def given(self, losses: Array) -> "Bootstrap":
        """The same resamples, with a group's rows counted as copies only as far as their losses are alike."""
        known = copy.copy(self)
        known.worth = 1 / design_effect(losses, self._members)
        return known

    @property
    def unseen(self) -> float:
        return unseen_share(self.worth * self.rows[0])

    def statistic(self, draws: Array, limits: Span = _ANY) -> Statistic:
        return Statistic(draws, self.stretch, limits)

    def share(self, draws: Array, rows: float | None = None) -> Statistic:
        """A share of all rows, or one that rests on so many `rows`, any of which could have been 0 or 1."""
        unseen = self.unseen if rows is None else unseen_share(self.worth * max(rows, 1))
        return Statistic(draws, self.stretch, SHARE, (unseen * draws[0], unseen * (1 - draws[0])))

    def loss(self, values: Array, if_wrong: Array, limits: Span = (0.0, np.inf)) -> Statistic:
        """A mean loss. `if_wrong` holds what each row would have lost with another label."""
        draws = self.mean(values)
        down, up = self.unseen * np.maximum(
            [draws[0] - values.min(), np.quantile(if_wrong, 0.25) - draws[0]], 0
        )
        return Statistic(draws, self.stretch, limits, (down, up), paired=True)

    def has_many(self, errors: Array) -> bool:
        """Whether these errors are enough to show how two methods differ on errors."""
        return self.worth * min(errors.sum(), len(errors) - errors.sum()) >= _MANY_ERRORS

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
