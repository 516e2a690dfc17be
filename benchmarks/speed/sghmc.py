"""Effective samples a second from the posterior of GoEmotions' head: 43,000 rows and 10,780 weights.

Every sampler runs four chains on the same posterior, and is judged on the same 64 logits by the same estimators.
calibrant's clock includes finding the mode, the curvature and its step. posteriors is handed all that it can use:
draws of the Laplace posterior to start from, and a step and friction worked out from the curvature's spectrum.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import posteriors
import torch
from torch.nn import functional as F

import calibrant
from benchmarks.common import WORK
from benchmarks.common.pairs import encoded
from benchmarks.common.timing import require, table
from calibrant.core.method import Problem, SharedWork
from calibrant.methods.posterior.chains import R_HAT_TARGET, Watch
from calibrant.methods.posterior.convergence import effective_sample_size, split_r_hat
from calibrant.methods.posterior.gradients import stiffness
from calibrant.methods.posterior.landscape import Landscape, PosteriorKey

CHAINS, BURN_IN, LEAST_STEPS = 4, 20, 80
Walk = Iterator[torch.Tensor]


def locate(problem: Problem) -> Landscape:
    return PosteriorKey(None, None, 1.0).at_mode(replace(problem, shared=SharedWork()))


def start_of(landscape: Landscape) -> torch.Tensor:
    return torch.randn(CHAINS, *landscape.point.shape, generator=torch.Generator().manual_seed(0))


def ours(problem: Problem) -> Walk:
    landscape = locate(problem)
    yield from calibrant.SGHMC().walk(landscape, start_of(landscape), problem.generator(), {})


def peer(
    landscape: Landscape, build: Callable, batch: int | None, whitened: bool = False, **settings: float
) -> Walk:
    """The chains are one tensor, which posteriors steps faster than it does four."""
    energy = landscape.energy
    design, dense = energy.design, energy.dense

    def weights_at(position: torch.Tensor) -> torch.Tensor:
        return landscape.point + landscape.displace(position) if whitened else position

    def log_posterior(position: torch.Tensor, rows: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        (x, y), weights = rows, weights_at(position)
        logits = (x @ weights.flatten(0, 1).T).unflatten(1, (CHAINS, -1))
        loss = F.binary_cross_entropy_with_logits(logits, y[:, None].expand_as(logits), reduction="sum")
        prior = energy.precision / 2 * (weights - energy.centre).square().sum()
        return -len(design) / len(x) * loss - prior, torch.empty(0)

    torch.manual_seed(0)
    transform = build(log_posterior, **settings)
    start = start_of(landscape)
    state = transform.init(start if whitened else landscape.point + landscape.displace(start))
    while True:
        rows = slice(None) if batch is None else torch.randint(len(design), (batch,))
        state = transform.update(state, (design[rows], dense[rows]))[0]
        yield weights_at(state.params)


def follow(walk: Walk, watch: Watch, limit: float) -> tuple[torch.Tensor, float]:
    """The watched logits, until R-hat is met or `limit` seconds pass, and the time spent in the sampler."""
    trace, seconds, check = [], 0.0, BURN_IN + LEAST_STEPS
    while seconds < limit:
        start = time.perf_counter()
        weights = next(walk)
        seconds += time.perf_counter() - start
        trace.append(watch(weights))
        if len(trace) == check:
            if not split_r_hat(torch.stack(trace[BURN_IN:])).max() > R_HAT_TARGET:  # NaN ends it too.
                break
            check += max(40, check // 10)
    return torch.stack(trace[BURN_IN:]), seconds


def measure(work: Path) -> str:
    problem = encoded("goemotions", work).problem
    landscape = locate(problem)
    watch, spectrum = Watch(landscape, problem.generator()), landscape.energy.spectrum(landscape.curvature)
    stiffest, softest = 1 / spectrum.min().item(), 1 / spectrum.max().item()
    # BAOA is stable below 2/√λ. The SGHMC of posteriors takes Euler steps, which need less than friction/λ.
    baoa = {"lr": 1.5 / stiffest**0.5, "alpha": softest**0.5}
    euler = {"lr": 0.005 / stiffest**0.5, "alpha": stiffest**0.5}  # shorter still, for the noise of a batch
    white = {"lr": 1.5 / stiffness(landscape, start_of(landscape)) ** 0.5, "alpha": 1.0}
    sghmc, splitting = posteriors.sgmcmc.sghmc.build, posteriors.sgmcmc.baoa.build
    contestants = {
        "calibrant `sghmc`, at its defaults": (ours(problem), 60),
        "posteriors SGHMC, default friction, batch 256": (
            peer(landscape, sghmc, 256, lr=1e-2 / stiffest),
            15,
        ),
        "posteriors SGHMC, tuned, batch 256": (peer(landscape, sghmc, 256, **euler), 30),
        "posteriors at its best: BAOA on all rows": (peer(landscape, splitting, None, **baoa), 90),
        "The same in calibrant's whitened coordinates": (
            peer(landscape, splitting, None, whitened=True, **white),
            90,
        ),
    }
    rows, own = [], None
    for name, (walk, limit) in contestants.items():
        trace, seconds = follow(walk, watch, limit)
        own = trace if own is None else own
        r_hat, ess = split_r_hat(trace).max().item(), effective_sample_size(trace).min().item()
        spread = (trace.std((0, 1)) / own.std((0, 1))).mean().item()
        shift = ((trace.mean((0, 1)) - own.mean((0, 1))) / own.std((0, 1))).square().mean().sqrt().item()
        mixed = r_hat <= R_HAT_TARGET
        require(not mixed or (abs(spread - 1) < 0.1 and shift < 0.2), f"{name} found another posterior.")
        found = [f"{ess:.0f}", f"{ess / seconds:.1f}"] if mixed else ["not mixed", ""]
        rows.append([name, f"{len(trace):,}", f"{seconds:.1f}", f"{r_hat:.3f}", *found])
    return table(["Sampler", "Steps", "Seconds", "R-hat", "Effective samples", "A second"], rows)


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    print(measure(WORK))
