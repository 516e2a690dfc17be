"""How well a score puts right answers first, and whether it is an honest probability."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from calibrant.metrics import calibration, ranking
from calibrant.metrics.bootstrap import Array, Bootstrap, Estimate, Statistic, as_array, ratio

ACCURACY_TARGETS = (80, 90, 95)
_RESAMPLES = 1000


def coverage_at(accuracy: float) -> Callable[[Array, Array], Array]:
    """The largest share of answers that is this accurate. Accuracy need not fall as coverage grows."""

    def curve(rows: Array, errors: Array) -> Array:
        accepted = rows.cumsum(-1)
        meets = accepted - errors.cumsum(-1) >= accuracy * accepted - 1e-9
        return ratio((accepted * meets).max(-1), accepted[..., -1])

    return curve


class AnswerScorer:
    """Scores one split's answers, all on the same resamples of whole groups.

    `baseline` holds the log odds of the model's own probability, which changes are measured from.
    """

    def __init__(self, right: Tensor, groups: Array, baseline: Tensor, seed: int) -> None:
        self._right, self._bootstrap = as_array(right), Bootstrap(groups, seed, _RESAMPLES)
        self._baseline = self._ranked(baseline, ranking.risk_area).draws
        self.accuracy = Statistic(self._bootstrap.mean(self._right)).estimate()

    def _ranked(self, log_odds: Tensor, curve: ranking.Curve) -> Statistic:
        return ranking.resampled(self._bootstrap, as_array(log_odds), 1 - self._right, curve)

    def score(self, log_odds: Tensor) -> dict[str, Estimate]:
        """`aurc_change` is paired and relative: −0.1 is an AURC 10% below the baseline's."""
        logits, probs = as_array(log_odds), as_array(log_odds.double().sigmoid())
        area = self._ranked(log_odds, ranking.risk_area)
        statistics = {
            "aurc": area,
            "aurc_change": Statistic(ratio(area.draws, self._baseline) - 1),
            "error_auroc": self._ranked(log_odds, ranking.error_auroc),
            **{
                f"coverage_at_{target}": self._coverage(log_odds, target / 100) for target in ACCURACY_TARGETS
            },
            "nll": Statistic(self._bootstrap.mean(np.logaddexp(0, logits) - self._right * logits)),
            "brier": Statistic(self._bootstrap.mean(np.square(probs - self._right))),
            "ece": calibration.pooled_ece(
                self._bootstrap, probs, self._right, calibration.equal_width(probs)
            ),
        }
        return {name: statistic.estimate() for name, statistic in statistics.items()}

    def _coverage(self, log_odds: Tensor, accuracy: float) -> Statistic:
        if self._right.all():
            return Statistic(np.ones(len(self._baseline)))
        return self._ranked(log_odds, coverage_at(accuracy))
