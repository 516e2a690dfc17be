"""The front of output against cost, and how settings scale along it. Larger outputs are better."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy import stats

Point = tuple[float, ...]
"""A value for each dimension."""


@dataclass(frozen=True)
class Run:
    point: Point
    output: float
    cost: float


@dataclass(frozen=True)
class Group:
    """The runs of one point, with their mean output and mean cost."""

    point: Point
    runs: tuple[Run, ...]
    output: float
    cost: float


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Cheapest first, and of equal costs the best first."""
    repeats: dict[Point, list[Run]] = {}
    for run in runs:
        repeats.setdefault(run.point, []).append(run)
    groups = [
        Group(point, tuple(own), fmean(run.output for run in own), fmean(run.cost for run in own))
        for point, own in repeats.items()
    ]
    return sorted(groups, key=lambda group: (group.cost, -group.output))


def find_front(runs: Sequence[Run], quantile: float = 0.0, *, conservative: bool = False) -> list[Group]:
    """The best group within this quantile of the costs, then each dearer one that beats the last.

    A `conservative` front distrusts luck: a point seen once must beat the last member's best single run, and
    the first member is a repeated point if one is cheap enough.
    """
    groups = group_runs(runs)
    limit = max(np.quantile([run.cost for run in runs], quantile), groups[0].cost)
    cheap = [group for group in groups if group.cost <= limit]
    repeated = [group for group in cheap if conservative and len(group.runs) > 1]
    front = [max(repeated or cheap, key=lambda group: group.output)]
    for group in groups:
        last = front[-1]
        doubted = conservative and len(group.runs) == 1
        bar = max(run.output for run in last.runs) if doubted else last.output
        if group.cost > last.cost and group.output > bar:
            front.append(group)
    return front


def scaling_law(costs: Sequence[float], coordinates: Sequence[float] | np.ndarray) -> dict[str, float] | None:
    """The least-squares line of a coordinate on log₁₀ cost, with the slope's 95% t interval.

    Where the coordinate is log₁₀ v, the slope is the exponent in v ∝ costᵏ. It needs three points.
    """
    if len(set(costs)) < 3:
        return None
    x, y = np.log10(costs), np.asarray(coordinates, dtype=float)
    rise = y - y[0]  # so that a constant has a slope of exactly 0
    slope, intercept = np.polyfit(x, rise, 1).tolist()
    residuals = rise - slope * x - intercept
    error = np.sqrt(residuals @ residuals / (len(x) - 2) / (len(x) * x.var()))
    margin = float(stats.t.ppf(0.975, len(x) - 2) * error)
    return {
        "value": slope,
        "low": slope - margin,
        "high": slope + margin,
        "intercept": intercept + float(y[0]),
    }
