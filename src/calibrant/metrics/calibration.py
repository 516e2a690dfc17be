"""Do stated probabilities match observed frequencies?"""

from statistics import NormalDist

import numpy as np
from torch import Tensor

from calibrant.core.prediction import Prediction
from calibrant.core.task import Task
from calibrant.metrics.bootstrap import SHARE, TAILS, Array, Bootstrap, Statistic, as_array, design_effect
from calibrant.metrics.outcomes import confidence, correct

BINS = 15
_COLUMNS = 32  # labels binned at a time
_CLEAR = 2.5  # standard errors beyond which the sign of a bin's gap is taken as known
_NOMINAL = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


def claims(task: Task, prediction: Prediction, targets: Tensor) -> tuple[Array, Array]:
    """Stated probabilities, and whether each came true: of the top class, or of every row-label pair."""
    if task.kind == "multiclass":
        return as_array(confidence(task, prediction)), as_array(correct(task, prediction, targets))
    return as_array(prediction.mean), as_array(targets > 0.5)


def equal_width(stated: Array, count: int = BINS) -> Array:
    """Each probability's bin. Bins hold their lower edge, and the last one holds 1 too."""
    return (stated * count).astype(np.int8).clip(0, count - 1)


def equal_mass(stated: Array) -> Array:
    """Each probability's bin, when bins are near-equal runs of the sorted values and ties stay together."""
    runs = np.array_split(np.sort(stated, axis=None), min(BINS, stated.size))
    return np.searchsorted([run[-1] for run in runs[:-1]], stated)


def pooled_ece(
    bootstrap: Bootstrap, stated: Array, happened: Array, bins: Array, count: int = BINS
) -> Statistic:
    """ECE = Σ_b |g_b|, with g_b = Σ_{i in b} (c_i − a_i) / N over all N claims."""
    per_row = stated.size / len(stated)
    return _with_interval(
        bootstrap, _absolute_sums(bootstrap, stated, happened, bins, count) / per_row, per_row
    )


def per_class_ece(bootstrap: Bootstrap, probs: Array, truth: Array) -> Statistic:
    """The mean over columns of each column's own equal-width ECE."""
    width = probs.shape[1]
    sums = np.zeros((3, len(bootstrap.rows)))
    for start in range(0, width, _COLUMNS):
        stated, happened = probs[:, start : start + _COLUMNS], truth[:, start : start + _COLUMNS]
        cells = equal_width(stated) + BINS * np.arange(stated.shape[1], dtype=np.int16)
        sums += _absolute_sums(bootstrap, stated, happened, cells, BINS * stated.shape[1]) / width
    return _with_interval(bootstrap, sums, width)


def _absolute_sums(bootstrap: Bootstrap, stated: Array, happened: Array, bins: Array, count: int) -> Array:
    """Σ|g| for each draw, and two bounds on what noise e = g* − g adds to it.

    Noise adds at least Σ sign(g) e, and at most Σ|e|. The first is exact for a bin whose gap is far from 0,
    so such bins use it in both bounds. Resamples show too little noise in a bin with few rows, so it is at least
    what the stated probabilities imply.
    """
    gaps = bootstrap.totals(stated - happened, bins, count) / bootstrap.rows[:, None]
    implied = np.bincount(bins.ravel(), (stated * (1 - stated)).ravel(), count) / bootstrap.worth
    used = gaps.any(0)
    gaps, implied = gaps[:, used], np.sqrt(implied[used].clip(0)) / len(stated)
    noise = bootstrap.stretch * (gaps - gaps[0])
    signed = np.sign(gaps[0]) * noise
    clear = np.abs(gaps[0]) > _CLEAR * np.maximum(noise.std(0), implied)
    most = np.where(clear, signed, np.maximum(np.abs(noise), implied))
    return np.stack([np.abs(gaps).sum(1), signed.sum(1), most.sum(1)])


def _with_interval(bootstrap: Bootstrap, sums: Array, per_row: float) -> Statistic:
    """An interval for the population's binned ECE.

    Noise inflates a sum of absolute values, and resampling inflates it again, so the percentile interval of a
    well calibrated model would lie above its value, when the truth lies below.
    """
    draws, least, most = sums
    if len(draws) == 1:
        return Statistic(draws)
    down, up = np.quantile(most[1:], TAILS[1]), -np.quantile(least[1:], TAILS[0])
    unseen = bootstrap.unseen / per_row
    return Statistic(draws, limits=SHARE, bounds=(draws[0] - max(down, unseen), draws[0] + max(up, unseen)))


def covered(prediction: Prediction, targets: Tensor, level: float) -> Array:
    """The share of each row's targets inside the central Gaussian interval of probability `level`."""
    assert prediction.variance is not None
    half_width = NormalDist().inv_cdf(0.5 + level / 2) * np.sqrt(as_array(prediction.variance))
    return (np.abs(as_array(prediction.mean) - as_array(targets)) <= half_width).mean(1)


def reliability(
    task: Task, prediction: Prediction, targets: Tensor, groups: Tensor | Array | None = None
) -> dict[str, list[float]]:
    """A reliability diagram: the non-empty bins of `ece`, or intervals' nominal and actual coverage.

    With `groups`, a bin's `count` is the number of independent cases that it is worth.
    """
    if task.kind == "regression":
        observed = [float(covered(prediction, targets, level).mean()) for level in _NOMINAL]
        return {"predicted": list(_NOMINAL), "observed": observed, "count": [targets.numel()] * len(_NOMINAL)}
    stated, happened = (values.ravel() for values in claims(task, prediction, targets))
    gaps = (stated - happened).reshape(len(targets), -1).mean(1)
    alike = 1 if groups is None else design_effect(gaps, np.unique(groups, return_inverse=True)[1])
    bins = equal_width(stated)
    count = np.bincount(bins)
    used = count > 0
    return {
        "predicted": (np.bincount(bins, stated)[used] / count[used]).tolist(),
        "observed": (np.bincount(bins, happened)[used] / count[used]).tolist(),
        "count": np.ceil(count[used] / alike - 1e-9).astype(int).tolist(),
    }
