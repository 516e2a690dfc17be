"""How often a cheap label is the one that the gold source would have given."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from calibrant.methods.fusion.classifier import Classifier, class_indicators, class_probabilities, left_out
from calibrant.methods.fusion.kernel import FusionRows
from calibrant.metrics.bootstrap import Array, Bootstrap, Estimate, effective_count

_LEAST_PAIRS = 20
_MOST_ROWS, _RESAMPLES = 5000, 1000


@dataclass(frozen=True)
class Trust:
    """`chance` is the agreement of unrelated labels with these class shares. `pairs` counts items with both."""

    agreement: Estimate
    chance: float
    basis: Literal["counted", "inferred", "unknown"]
    pairs: int


def assess_trust(rows: FusionRows, items: Tensor, gold_only: Classifier, seed: int) -> Trust:
    """Rows with the same value in `items`, which counts from 0, are one item."""
    labels = class_indicators(rows.y)
    chance = labels[rows.gold].mean(0).dot(labels[~rows.gold].mean(0)).item()
    agreement, pairs = counted_agreement(rows, items)
    if agreement["value"] is not None:
        return Trust(agreement, chance, "counted", pairs)
    agreement = _infer(rows, gold_only, seed)
    return Trust(agreement, chance, "unknown" if agreement["value"] is None else "inferred", pairs)


def counted_agreement(rows: FusionRows, items: Tensor) -> tuple[Estimate, int]:
    """Over the items that have both labels, if they are enough, and their number."""
    labels = class_indicators(rows.y)
    gold, cheap = (
        labels.new_zeros(int(items.max()) + 1, labels.shape[1]).index_add_(0, items[side], labels[side])
        for side in (rows.gold, ~rows.gold)
    )
    both = gold.any(1) & cheap.any(1)
    if (pairs := int(both.sum())) < _LEAST_PAIRS:
        return Estimate(value=None, low=None, high=None), pairs
    matches = (gold * cheap).sum(1)[both] / (gold.sum(1) * cheap.sum(1))[both]
    return _share(matches.sum().item(), pairs), pairs


def _share(hits: float, count: int) -> Estimate:
    """With Jeffreys's interval."""
    low, high = stats.beta.interval(0.95, hits + 0.5, count - hits + 0.5)
    return Estimate(value=hits / count, low=min(low, hits / count), high=max(high, hits / count))


def _infer(rows: FusionRows, gold_only: Classifier, seed: int) -> Estimate:
    """Suppose that a cheap label copies the gold one with probability λ, and is otherwise random.

    Then λ = Cov(cheap, h) / Cov(gold, h) for any h(x) that has not seen the labels in question: here the
    gold-only classifier. With class shares π, the agreement is λ(1 − π_goldᵀπ_gold) + π_cheapᵀπ_gold.
    There is no estimate unless h is clearly related to the gold labels. The interval does without the supposition.
    """
    unknown = Estimate(value=None, low=None, high=None)
    gold, cheap = rows.take(rows.gold), rows.take(rows.unrelated()).sample(_MOST_ROWS, seed)
    if len(cheap) < _LEAST_PAIRS:
        return unknown
    own = class_probabilities(left_out(gold_only.posterior, gold), gold_only.sharpness)
    others = class_indicators(gold_only.predict(cheap.x).mean)
    gold_link, gold_shares = _resampled(gold, own, seed)
    cheap_link, cheap_shares = _resampled(cheap, others, seed + 1)
    if len(gold_link) != len(cheap_link) or not np.quantile(gold_link, 0.025) > 0:
        return unknown
    copied, shares = cheap_link[0] / gold_link[0], gold_shares[0]
    agreement = copied * (1 - shares @ shares) + cheap_shares[0] @ shares
    low, high = _bounds(_matches(gold, own), _matches(cheap, others))
    return Estimate(value=float(np.clip(agreement, low, high)), low=low, high=high)


def _matches(rows: FusionRows, probs: Tensor) -> Array:
    """How often the labels are the likeliest class, with the interval's ends. A group counts as one row."""
    share = class_indicators(rows.y).gather(1, probs.argmax(1, keepdim=True)).mean().item()
    count = round(effective_count(rows.groups.unique(return_counts=True)[1].numpy()))
    return np.array(list(_share(share * count, count).values()))


def _bounds(one: Array, other: Array) -> tuple[float, float]:
    """Two labels that match a third at the rates a ≥ b match each other at a rate from a + b − 1 to 1 − a + b.

    The margins of a and b are added in squares (Zou and Donner, 2008).
    """
    (a, a_low, _), (b, b_low, b_high) = sorted([one, other], key=lambda share: -share[0])
    low, high = a + b - 1 - np.hypot(a - a_low, b - b_low), 1 - a + b + np.hypot(a - a_low, b_high - b)
    return max(float(low), 0.0), min(float(high), 1.0)


def _resampled(rows: FusionRows, probs: Tensor, seed: int) -> tuple[Array, Array]:
    """The covariance of labels and `probs`, summed over classes, and the class shares, on each resample."""
    bootstrap, labels = Bootstrap(rows.groups.numpy(), seed, _RESAMPLES), class_indicators(rows.y)
    cells = torch.arange(labels.shape[1]).expand_as(labels).numpy()
    shares, means = (
        bootstrap.totals(part.numpy(), cells, labels.shape[1]) / bootstrap.rows[:, None]
        for part in (labels, probs)
    )
    return bootstrap.mean((labels * probs).sum(1).numpy()) - (shares * means).sum(1), shares
