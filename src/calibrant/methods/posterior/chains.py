"""The engine of all samplers: parallel chains in whitened coordinates, run until they agree."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.core.method import Fit
from calibrant.core.settings import check_count, checked
from calibrant.methods.posterior.base import HeadMethod, fit_of_draws
from calibrant.methods.posterior.convergence import effective_sample_size, split_r_hat
from calibrant.methods.posterior.landscape import Landscape

R_HAT_TARGET = 1.05
_WATCHED = 64
_ROUND = 40
_COSTLY = 250_000  # weights in a head whose steps are too dear to take in vain


@dataclass(frozen=True, kw_only=True)
class Sampler(HeadMethod):
    """Runs `chains` chains from Laplace draws, and keeps `draws` heads spread evenly over them.

    After `burn_in` steps it goes on until R-hat is at most 1.05 on every watched logit, or for `max_steps`.
    Setting `min_steps` asks for a longer run than that needs. On a very large head it gives up once it is clear
    that twice `max_steps` would not do.
    """

    chains: int = checked(4, check_count)
    draws: int = checked(64, check_count, least=2)
    burn_in: int = checked(20, check_count, least=0)
    min_steps: int = checked(80, check_count, least=4)
    max_steps: int = checked(800, check_count, least=4)

    @abstractmethod
    def walk(
        self, landscape: Landscape, start: Tensor, generator: torch.Generator, notes: dict[str, float]
    ) -> Iterator[Tensor]:
        """From whitened `start`, yield each step's (chains, k, d) weights. What it tuned goes in `notes`."""

    def approximate(self, landscape: Landscape, generator: torch.Generator) -> Fit:
        mode = landscape.point
        start = torch.randn(self.chains, *mode.shape, generator=generator, dtype=mode.dtype)
        watch, notes = Watch(landscape, generator), dict[str, float]()
        walk = self.walk(landscape, start, generator, notes)
        for _ in range(self.burn_in):
            next(walk)
        trace: list[Tensor] = []
        kept: list[Tensor] = []
        each, stride = -(-self.draws // self.chains), 1
        least = max(min(self.min_steps, self.max_steps), each)
        for step, weights in enumerate(walk, 1):
            trace.append(watch(weights))
            if step % stride == 0:
                kept.append(weights)
            if len(kept) == 2 * each:  # thin as the run grows, so that memory does not
                kept, stride = kept[1::2], 2 * stride
            if step >= least and (
                step >= self.max_steps or ((step - least) % _ROUND == 0 and self._is_done(trace, mode))
            ):
                break
        chosen = torch.stack([kept[i * len(kept) // each] for i in range(each)]).flatten(0, 1)[: self.draws]
        if not chosen.isfinite().all():
            raise FloatingPointError("The chains diverged. Lower step_size or raise prior_precision.")
        r_hat, ess = _r_hat(trace), effective_sample_size(torch.stack(trace)).min().item()
        warning = (
            f"The chains had not mixed after {len(trace)} steps (R-hat {r_hat:.2f}). Raise max_steps, to about "
            f"{max(_steps_needed(trace), 2 * len(trace)):,.0f}."
        )
        warnings = (warning,) if r_hat > R_HAT_TARGET else ()
        return fit_of_draws(landscape, chosen, warnings, r_hat=r_hat, ess=ess, steps=len(trace), **notes)

    def _is_done(self, trace: list[Tensor], mode: Tensor) -> bool:
        hopeless = mode.numel() > _COSTLY and _steps_needed(trace) > 2 * self.max_steps
        return hopeless or _r_hat(trace) <= R_HAT_TARGET


def _steps_needed(trace: list[Tensor]) -> float:
    """A rough figure, from R-hat² − 1 falling as 1/steps."""
    return round(len(trace) * (_r_hat(trace) ** 2 - 1) / (R_HAT_TARGET**2 - 1), -2)


def _r_hat(trace: list[Tensor]) -> float:
    return split_r_hat(torch.stack(trace)).max().item()


class Watch:
    """Logits of random rows, spread over the outputs. Convergence is judged on these, not on weights."""

    def __init__(self, landscape: Landscape, generator: torch.Generator) -> None:
        design, k = landscape.energy.design, len(landscape.point)
        self.rows = design[torch.randint(len(design), (_WATCHED,), generator=generator)]
        self.outputs = torch.randperm(k, generator=generator)[torch.arange(_WATCHED) % k]
        self.centred = landscape.energy.likelihood.coupled

    def __call__(self, weights: Tensor) -> Tensor:
        picked = weights[:, self.outputs]
        if self.centred:
            picked = picked - weights.mean(1, keepdim=True)
        return (picked * self.rows).sum(-1).double()
