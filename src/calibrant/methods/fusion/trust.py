"""How often a cheap label is the one that the gold source would have given."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from calibrant.methods.fusion.classifier import Classifier, class_indicators, class_probabilities, left_out
from calibrant.methods.fusion.kernel import Labelled
from calibrant.metrics.bootstrap import Array, Bootstrap, Estimate, Statistic, ratio

_LEAST_PAIRS = 20
_MOST_ROWS, _RESAMPLES = 5000, 1000


@dataclass(frozen=True)
class Trust:
    """`chance` is the agreement of unrelated labels with these class shares. `pairs` counts items with both."""

    agreement: Estimate
    chance: float
    basis: Literal["counted", "inferred", "unknown"]
    pairs: int


def assess_trust(rows: Labelled, items: Tensor, gold_only: Classifier, seed: int) -> Trust:
    """Rows with the same value in `items`, which counts from 0, have the same input."""
    labels = class_indicators(rows.y)
    chance = labels[rows.gold].mean(0).dot(labels[~rows.gold].mean(0)).item()
    gold, cheap = (
        labels.new_zeros(int(items.max()) + 1, labels.shape[1]).index_add_(0, items[side], labels[side])
        for side in (rows.gold, ~rows.gold)
    )
    both = gold.any(1) & cheap.any(1)
    if (pairs := int(both.sum())) >= _LEAST_PAIRS:
        matches = (gold * cheap).sum(1)[both] / (gold.sum(1) * cheap.sum(1))[both]
        return Trust(_share(matches.sum().item(), pairs), chance, "counted", pairs)
    agreement = _infer(rows, gold_only, seed)
    return Trust(agreement, chance, "unknown" if agreement["value"] is None else "inferred", pairs)


def _share(hits: float, count: int) -> Estimate:
    """With Jeffreys's interval."""
    low, high = stats.beta.interval(0.95, hits + 0.5, count - hits + 0.5)
    return Estimate(value=hits / count, low=min(low, hits / count), high=max(high, hits / count))


def _infer(rows: Labelled, gold_only: Classifier, seed: int) -> Estimate:
    """Suppose that a cheap label copies the gold one with probability λ, and is otherwise random.

    Then λ = Cov(cheap, h) / Cov(gold, h) for any h(x) that has not seen the labels in question: here the
    gold-only classifier. With class shares π, the agreement is λ(1 − π_goldᵀπ_gold) + π_cheapᵀπ_gold.
    There is no estimate unless h is clearly related to the gold labels.
    """
    unknown = Estimate(value=None, low=None, high=None)
    gold, cheap = rows.take(rows.gold), rows.take(rows.unrelated()).sample(_MOST_ROWS, seed)
    if len(cheap) < _LEAST_PAIRS:
        return unknown
    posterior = gold_only.posterior
    own = class_probabilities(left_out(posterior, gold), gold_only.sharpness)
    gold_link, gold_shares = _resampled(gold, own, seed)
    cheap_link, cheap_shares = _resampled(cheap, class_indicators(gold_only.predict(cheap.x).mean), seed + 1)
    if len(gold_link) != len(cheap_link) or not np.quantile(gold_link, 0.025) > 0:
        return unknown
    copied = ratio(cheap_link, gold_link)
    agreement = copied * (1 - np.square(gold_shares).sum(1)) + (cheap_shares * gold_shares).sum(1)
    return Statistic(agreement.clip(0, 1)).estimate()


def _resampled(rows: Labelled, probs: Tensor, seed: int) -> tuple[Array, Array]:
    """The covariance of labels and `probs`, summed over classes, and the class shares, on each resample."""
    bootstrap, labels = Bootstrap(rows.groups.numpy(), seed, _RESAMPLES), class_indicators(rows.y)
    cells = torch.arange(labels.shape[1]).expand_as(labels).numpy()
    shares, means = (
        bootstrap.totals(part.numpy(), cells, labels.shape[1]) / bootstrap.rows[:, None]
        for part in (labels, probs)
    )
    return bootstrap.mean((labels * probs).sum(1).numpy()) - (shares * means).sum(1), shares
