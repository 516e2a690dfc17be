"""The next point to try: local Bayesian optimisation around the front of output against cost.

It follows the authors' code (imbue-ai/carbs). docs/tune.md lists where it departs from that.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import erfcx, log_ndtr, ndtr, ndtri

from calibrant.search.front import Group, Observation, Point, find_front
from calibrant.search.gp import fit_process
from calibrant.search.space import RADIUS, Dimension

RANDOM_RUNS = 4
CHEAP_QUANTILE = 0.2
_RESAMPLE_EVERY = 5
_CANDIDATES = 100  # for each dimension
_MARGIN = 1.0  # ξ, in normal scores


@dataclass(frozen=True)
class History:
    """Costs are above 0, and larger outputs are better."""

    runs: list[Observation] = field(default_factory=list)
    failed: list[Point] = field(default_factory=list)
    pending: list[Point] = field(default_factory=list)


def suggest(
    space: Sequence[Dimension], history: History, max_cost: float, generator: np.random.Generator
) -> Point:
    """A pure function of its arguments, so a search needs no state but its history."""
    if len(history.runs) < RANDOM_RUNS:
        return tuple(_around(space, np.array([[dimension.start for dimension in space]]), generator)[0])
    if (repeat := _due_again(space, history, max_cost)) is not None:
        return repeat
    front = find_front(history.runs, CHEAP_QUANTILE, conservative=True)
    centres = np.array([group.point for group in front])
    candidates = _around(space, generator.choice(centres, _CANDIDATES * len(space)), generator)
    merit, log_cost = appraise(space, history, front, candidates, max_cost, generator)
    affordable = log_cost < math.log(max_cost)
    best = np.where(affordable, merit, -np.inf).argmax() if affordable.any() else log_cost.argmin()
    return tuple(candidates[best])


def _around(space: Sequence[Dimension], centres: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return np.stack([one.around(column, generator) for one, column in zip(space, centres.T, strict=True)], 1)


def _coordinates(space: Sequence[Dimension], points: Sequence[Point] | np.ndarray) -> np.ndarray:
    columns = zip(space, np.array(points).T, strict=True)
    return np.stack([one.coordinate(column) for one, column in columns], 1)


def _due_again(space: Sequence[Dimension], history: History, max_cost: float) -> Point | None:
    """After every few successes, the least tried point of the front, in case it was lucky."""
    tries = Counter([*(run.point for run in history.runs), *history.failed, *history.pending])
    if len(history.runs) <= _RESAMPLE_EVERY * (tries.total() - len(tries) + 1):
        return None
    allowed = [
        group.point
        for group in find_front(history.runs, CHEAP_QUANTILE)
        if group.cost <= max_cost
        and all(one.low <= value <= one.high for one, value in zip(space, group.point, strict=True))
    ]
    return min(allowed, key=tries.__getitem__, default=None)


def appraise(
    space: Sequence[Dimension],
    history: History,
    front: Sequence[Group],
    candidates: np.ndarray,
    max_cost: float,
    generator: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Each candidate's log(EI · P_local · P_success), and its predicted log cost.

    The improvement is over the front's output at the candidate's own cost, or at a random cost along the front
    if that is higher, which pushes the search upwards.
    """
    runs = history.runs
    seen, x = _coordinates(space, [run.point for run in runs]), _coordinates(space, candidates)
    scores, log_costs = normal_scores([run.output for run in runs]), np.log([run.cost for run in runs])
    middle, half = (log_costs.max() + log_costs.min()) / 2, np.ptp(log_costs) / 2 or 1.0

    def scaled(log_cost: np.ndarray) -> np.ndarray:
        return (log_cost - middle) / half

    output = fit_process(seen, scores)
    if history.pending:
        output = output.imagine(_coordinates(space, history.pending), generator)
    log_cost = middle + half * fit_process(seen, scaled(log_costs)).mean(x)

    members = [group.point for group in front]
    on_front = np.array([run.point in members for run in runs])
    along = fit_process(scaled(log_costs[on_front])[:, None], scores[on_front], smooth=True)
    least, most = math.log(front[0].cost), math.log(front[-1].cost)
    aim = generator.uniform(least, max(least, min(most, math.log(max_cost))))
    levels = along.mean(scaled(np.append(log_cost, aim).clip(least, most))[:, None])
    baseline = np.maximum(levels[:-1], levels[-1])

    deviation = output.deviation(x)
    merit = np.log(deviation) + log_improvement((output.mean(x) - baseline - _MARGIN) / deviation)
    merit -= cdist(x, _coordinates(space, members), "sqeuclidean").min(1) / (2 * RADIUS**2)
    if history.failed:
        merit += log_success(seen, _coordinates(space, history.failed), x)
    return merit, log_cost


def log_success(succeeded: np.ndarray, failed: np.ndarray, x: np.ndarray) -> np.ndarray:
    """log Φ(−μ/σ), for a process that is fitted to −1 at successes and +1 at failures."""
    signs = np.repeat([-1.0, 1.0], [len(succeeded), len(failed)])
    failure = fit_process(np.concatenate([succeeded, failed]), signs)
    return log_ndtr(-failure.mean(x) / failure.deviation(x))


def normal_scores(outputs: Sequence[float]) -> np.ndarray:
    """Φ⁻¹ of a distribution function that is linear between √n quantiles, and runs from 1/2n to 1 − 1/2n."""
    count = len(outputs)
    levels = np.linspace(0, 1, max(3, math.isqrt(count)))
    knots, values = np.quantile(outputs, levels), np.asarray(outputs)
    # Averaging both directions gives tied knots their middle level.
    shares = (np.interp(values, knots, levels) - np.interp(-values, -knots[::-1], -levels[::-1])) / 2
    return ndtri((0.5 + shares * (count - 1)) / count)


def log_improvement(z: np.ndarray) -> np.ndarray:
    """log(φ(z) + zΦ(z)): the expected improvement for unit deviation, without underflow far below 0."""
    upper, lower = np.maximum(z, -1), np.clip(z, -1e3, -1)
    plain = np.log(np.exp(-(upper**2) / 2) / math.sqrt(math.tau) + upper * ndtr(upper))
    # Below −1 it is φ(z)(1 + zΦ(z)/φ(z)), and far below, the bracket is 1/z².
    bracket = np.log1p(lower * math.sqrt(math.pi / 2) * erfcx(-lower / math.sqrt(2)))
    tail = bracket - 2 * np.log(np.minimum(z, lower) / lower) - (z**2 + math.log(math.tau)) / 2
    return np.where(z > -1, plain, tail)
