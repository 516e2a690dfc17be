"""The quantile behind every promise that holds on average."""

import math
from fractions import Fraction

from torch import Tensor

from calibrant.core.privacy import just_above


def conformal_quantile(scores: Tensor, coverage: float) -> float | None:
    """Just above the ⌈(n + 1)·coverage⌉-th smallest of n scores, or None if there are too few.

    A new exchangeable score is at or below it with probability at least `coverage`.
    """
    rank = math.ceil((len(scores) + 1) * as_typed(coverage))
    return just_above(scores.kthvalue(rank).values.item(), scores) if rank <= len(scores) else None


def rows_for(coverage: float) -> int:
    """The fewest scores that have a conformal quantile."""
    return math.ceil(as_typed(coverage) / (1 - as_typed(coverage)))


def as_typed(share: float) -> Fraction:
    """The number that the user meant, so that 0.9 / (1 − 0.9) is 9 and not a hair more."""
    return Fraction(f"{share:.15g}")
