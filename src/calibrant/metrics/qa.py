"""How well a score puts right answers first, and whether it is an honest probability."""

import numpy as np
from torch import Tensor

from calibrant.metrics import calibration, ranking
from calibrant.metrics.bootstrap import SHARE, Array, Bootstrap, Estimate, Statistic, as_array, ratio
from calibrant.metrics.precision import accepted_at

ACCURACY_TARGETS = (80, 90, 95)


class AnswerScorer:
    """Scores one split's answers, all on the same resamples of whole groups.

    `baseline` holds the log odds of the model's own probability, which changes are measured from.
    """

    def __init__(
        self, right: Tensor, groups: Array, baseline: Tensor, seed: int, resamples: int = 1000
    ) -> None:
        self._right = as_array(right)
        self._bootstrap = Bootstrap(groups, seed, resamples).given(as_array(baseline) * (2 * self._right - 1))
        self._baseline = self._ranked(baseline, ranking.risk_area).draws
        self.accuracy = self._bootstrap.share(self._bootstrap.mean(self._right)).estimate()

    def _ranked(self, log_odds: Tensor, curve: ranking.Curve) -> Statistic:
        return ranking.resampled(self._bootstrap, as_array(log_odds), 1 - self._right, curve)

    def score(self, log_odds: Tensor) -> dict[str, Estimate]:
        """`aurc_change` is paired and relative: −0.1 is an AURC 10% below the baseline's.

        It has no interval if there are few errors.
        """
        bootstrap, right = self._bootstrap, self._right
        logits, probs = as_array(log_odds), as_array(log_odds.double().sigmoid())
        area = self._ranked(log_odds, ranking.risk_area)
        change = ratio(area.draws, self._baseline) - 1
        statistics = {
            "aurc": area,
            "aurc_change": bootstrap.statistic(change if area.paired else change[:1], (-1, np.inf)),
            "error_auroc": self._ranked(log_odds, ranking.error_auroc),
            **{
                f"coverage_at_{target}": accepted_at(
                    bootstrap, logits, right, target / 100, np.ones_like(right)
                )
                for target in ACCURACY_TARGETS
            },
            "nll": bootstrap.loss(
                *(np.logaddexp(0, logits) - truth * logits for truth in (right, 1 - right))
            ),
            "brier": bootstrap.loss(np.square(probs - right), np.square(probs - 1 + right), SHARE),
            "ece": calibration.pooled_ece(bootstrap, probs, right, calibration.equal_width(probs)),
        }
        return {name: statistic.estimate() for name, statistic in statistics.items()}
