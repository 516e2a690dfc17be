"""How much can be accepted at a fixed precision: recall, or the share of answers."""

import numpy as np
from scipy import special
from torch import Tensor

from calibrant.core.prediction import Prediction
from calibrant.metrics.bootstrap import SHARE, TAILS, Array, Bootstrap, Statistic, as_array, ratio

_MAX_LEVELS = 512


def recall_at_precision(
    bootstrap: Bootstrap, prediction: Prediction, truth: Tensor, precision: float
) -> Statistic:
    """The highest recall of any one threshold whose precision is at least `precision`, over row-label pairs.

    `truth` is 0 or 1, (rows, width). The value is 0 if no threshold will do, and undefined with no positive pair.
    """
    positive = as_array(truth)
    return accepted_at(bootstrap, as_array(prediction.mean), positive, precision, positive)


def accepted_at(
    bootstrap: Bootstrap, scores: Array, positive: Array, precision: float, counted: Array
) -> Statistic:
    """The largest share of the `counted` entries that a threshold on `scores` accepts at this precision.

    The value jumps with the sample, which resamples follow badly. So the interval runs from what is accepted
    by the last threshold that is surely precise enough, to what is by the last that may be. At most 512 are tried.
    """
    if not counted.any():
        return Statistic(np.array([np.nan]))
    thresholds, parts = np.unique(scores), (np.ones_like(scores), positive, counted)
    level = _levels(scores, thresholds).ravel()
    accepted, hits, found = (np.bincount(level, part.ravel()).cumsum() for part in parts)
    value = (found * (hits >= precision * accepted - 1e-9)).max() / found[-1]
    if len(bootstrap.rows) == 1:
        return Statistic(np.array([value]))

    ranked = np.sort(scores[counted > 0])
    thresholds = np.unique(np.append(ranked[:: -(-len(ranked) // _MAX_LEVELS)], scores.min()))
    level = _levels(scores, thresholds)
    accepted, hits, found = (bootstrap.totals(part, level, len(thresholds)).cumsum(1) for part in parts)
    least, most = _precision_bounds(bootstrap, accepted, hits)
    shares = np.column_stack([np.zeros(len(found)), ratio(found, found[:, -1:])])
    sure, possible = (np.flatnonzero(np.append(True, end >= precision))[-1] for end in (least, most))
    low = bootstrap.share(shares[:, sure], counted.sum()).estimate()["low"]
    high = bootstrap.share(shares[:, min(possible + 1, len(thresholds))], counted.sum()).estimate()["high"]
    return Statistic(np.full(2, value), limits=SHARE, bounds=(low or 0.0, high or 1.0))


def _levels(scores: Array, thresholds: Array) -> Array:
    """How many of the rising `thresholds` lie above each score."""
    return len(thresholds) - np.searchsorted(thresholds, scores, side="right")


def _precision_bounds(bootstrap: Bootstrap, accepted: Array, hits: Array) -> tuple[Array, Array]:
    """Clopper and Pearson's bounds at each threshold, for as many trials as give the resamples' variance."""
    rate = hits[0] / accepted[0]
    variance = np.mean((hits - rate * accepted) ** 2, 0) / accepted[0] ** 2
    trials = np.fmin(ratio(rate * (1 - rate), variance), accepted[0] * bootstrap.worth) / bootstrap.stretch**2
    right, wrong = trials * rate, trials * (1 - rate)
    least = np.nan_to_num(special.betaincinv(right, wrong + 1, TAILS[0]), nan=0)
    return least, np.nan_to_num(special.betaincinv(right + 1, wrong, TAILS[1]), nan=1)
