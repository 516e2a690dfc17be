"""Does a score put the right rows first? Rows with equal scores always move together."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from calibrant.metrics.bootstrap import Array, Bootstrap, Statistic, as_array, ratio

Curve = Callable[[Array, Array], Array]
"""A summary of the rows and the errors at each level of confidence, (..., levels), most confident first."""

_MAX_LEVELS = 256


def risk_area(rows: Array, errors: Array) -> Array:
    """AURC: the trapezoid area under errors / accepted against coverage, flat from the first level to 0."""
    accepted = rows.cumsum(-1)
    risk = np.nan_to_num(ratio(errors.cumsum(-1), accepted))
    previous = np.where(accepted > rows, np.roll(risk, 1, -1), risk)
    return ratio((rows * (risk + previous)).sum(-1) / 2, accepted[..., -1])


def error_auroc(rows: Array, errors: Array) -> Array:
    """The chance that a right row is more confident than a wrong one. Ties count half."""
    right = rows - errors
    return ratio((errors * (right.cumsum(-1) - right / 2)).sum(-1), right.sum(-1) * errors.sum(-1))


def _resampled(bootstrap: Bootstrap, confidence: Array, errors: Array, curve: Curve) -> Array:
    """`curve`, exact on the rows as they are. Its spread comes from at most 256 levels of near-equal size."""
    level = _levels(confidence)
    rows = np.bincount(level)
    value = curve(rows, np.bincount(level, errors))
    if len(rows) > _MAX_LEVELS:
        level = ((rows.cumsum() - rows) * _MAX_LEVELS // len(level))[level]
    size = level.max() + 1
    draws = curve(bootstrap.totals(np.ones(len(level)), level, size), bootstrap.totals(errors, level, size))
    return draws - draws[0] + value


def resampled(bootstrap: Bootstrap, confidence: Array, errors: Array, curve: Curve) -> Statistic:
    """`error_auroc`, or `risk_area` of errors that are 0 or 1, or of any other losses."""
    draws = _resampled(bootstrap, confidence, errors, curve)
    if not np.isin(errors, (0, 1)).all():
        return bootstrap.statistic(draws, (0, np.inf))
    rows = min(errors.sum(), len(errors) - errors.sum()) if curve is error_auroc else None
    return replace(bootstrap.share(draws, rows), paired=bootstrap.has_many(errors))


def mean_auroc(bootstrap: Bootstrap, probs: Array, truth: Array) -> Statistic:
    """The mean, over the columns that have both outcomes, of each one's AUROC."""
    each = [
        resampled(bootstrap, stated, as_array(~true), error_auroc)
        for stated, true in zip(probs.T, truth.T, strict=True)
        if true.any() and not true.all()
    ]
    if not each:
        return Statistic(np.full(1, np.nan))
    draws = np.mean([np.nan_to_num(one.draws, nan=one.draws[0]) for one in each], 0)
    down, up = np.linalg.norm([one.unseen for one in each], axis=0) / len(each)
    return replace(each[0], draws=draws, unseen=(down, up))


def aurc(confidence: Tensor | Array, errors: Tensor | Array) -> float:
    """The area under the risk-coverage curve. Each row has a loss in `errors`."""
    level = _levels(as_array(confidence))
    return float(risk_area(np.bincount(level), np.bincount(level, as_array(errors))))


def risk_coverage(
    confidence: Tensor | Array, errors: Tensor | Array, points: int = 100
) -> dict[str, list[float]]:
    """The mean error of the most confident rows, at up to `points` near-even shares of all rows."""
    level = _levels(as_array(confidence))
    accepted = np.bincount(level).cumsum()
    risk = np.bincount(level, as_array(errors)).cumsum() / accepted
    kept = np.unique(np.searchsorted(accepted * points, np.arange(1, points + 1) * len(level)))
    return {"coverage": (accepted[kept] / len(level)).tolist(), "risk": risk[kept].tolist()}


def detection(in_scores: Tensor | Array, out_scores: Tensor | Array) -> dict[str, float]:
    """How well larger scores mark out-of-distribution rows, which are the positive class.

    `aupr` is average precision. `fpr95` is the share of in-distribution rows flagged by the highest threshold
    that catches 95% of the others.
    """
    from sklearn import metrics  # Slow to import, and prediction does not need it.

    ranks = -_levels(np.concatenate([as_array(in_scores), as_array(out_scores)]))  # finite, as sklearn needs
    is_out = np.arange(len(ranks)) >= len(in_scores)
    false_alarms, caught, _ = metrics.roc_curve(is_out, ranks, drop_intermediate=False)
    return {
        "auroc": float(metrics.auc(false_alarms, caught)),
        "aupr": float(metrics.average_precision_score(is_out, ranks)),
        "fpr95": float(false_alarms[np.searchsorted(caught, 0.95)]),
    }


def _levels(scores: Array) -> Array:
    """Each score's rank among the distinct scores, from 0 for the largest."""
    return np.unique(-scores, return_inverse=True)[1]
