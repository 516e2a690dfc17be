"""Monte Carlo over the posterior that `single-pass` propagates: its baseline."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from calibrant.core.encoded import Encoded, Runner
from calibrant.core.method import Fit, Problem, Tuner
from calibrant.core.settings import check_count, checked
from calibrant.methods.blocks.base import BlockMethod, pilot
from calibrant.methods.blocks.layers import Layer, linear_layers
from calibrant.methods.blocks.posterior import LayerPosterior
from calibrant.methods.blocks.scale import unit_scale
from calibrant.methods.gauss_newton import label_free_likelihood
from calibrant.methods.scaling.temperature import temperature_on
from calibrant.methods.sharpness import Candidate, Redrawn, tune_sharpness
from calibrant.models.internals.interior import replacing_forward

_KEPT_VALUES = 2**27  # of the draws, between batches
_STEP, _RUNGS = 8.0, range(-2, 4)  # logit variances from 1/64 to 512, about the range of single-pass
_PILOT_DRAWS = 16


@dataclass(frozen=True)
class BlockDraws(Redrawn, tag="block-draws"):
    """`draws` draws of the weights, in opposite pairs, with `variance_scale` times the covariance of `posteriors`."""

    posteriors: tuple[LayerPosterior, ...]
    variance_scale: float
    draws: int
    seed: int

    def outputs(self, rows: Encoded, runner: Runner | None) -> Tensor:
        assert runner is not None and rows.inputs is not None
        with runner.interior(rows.inputs) as inside:
            every = linear_layers(inside.module)
            layers = [every[posterior.index] for posterior in self.posteriors]
            means = [layer.matrix() for layer in layers]
            size = sum(len(p.outputs) * mean.shape[1] for p, mean in zip(self.posteriors, means, strict=True))
            shifts_of = lru_cache(max(1, _KEPT_VALUES // size))(partial(self._shifts, means))

            @contextmanager
            def perturb(draw: int, _: Any) -> Iterator[None]:
                step = math.sqrt(self.variance_scale) * (-1) ** draw
                with ExitStack() as stack:
                    for parts in zip(layers, self.posteriors, means, shifts_of(draw // 2), strict=True):
                        stack.enter_context(replacing_forward(parts[0].module, _shifted(*parts, step)))
                    yield

            return inside.draws(rows.inputs, [layer.module for layer in layers], self.draws, perturb)

    def _shifts(self, means: list[Tensor], pair: int) -> list[Tensor]:
        """A pair's draw depends on the seed alone, so more draws extend the same ones."""
        seeds = torch.randint(2**31, (pair + 1,), generator=torch.Generator().manual_seed(self.seed))
        generator = torch.Generator().manual_seed(int(seeds[-1]))
        return [
            posterior.draw(generator, mean) for posterior, mean in zip(self.posteriors, means, strict=True)
        ]


def _shifted(
    layer: Layer, posterior: LayerPosterior, mean: Tensor, shift: Tensor, step: float
) -> Callable[..., Tensor]:
    """The layer's forward with other weights, in float32 or better so that a small shift is not rounded away."""
    outputs, bias = posterior.outputs.to(mean.device), layer.offset
    weight = mean.contiguous().index_add(0, outputs, shift[:, : mean.shape[1]], alpha=step)
    if bias is not None and layer.bias is not None:
        bias = bias.index_add(0, outputs, shift[:, -1], alpha=step)
    return lambda input: F.linear(input.to(weight.dtype), weight, bias).to(input.dtype)


@dataclass(frozen=True, kw_only=True)
class LaplaceBlocks(BlockMethod):
    """Average the probabilities of `draws` draws of the weights. The blocks below them run once.

    Val tunes a scale on the covariance and one on the logits. Each scale on the covariance that is tried costs
    `draws` passes of the top blocks, so they lie a factor of 8 apart, and the search walks downhill.
    """

    draws: int = checked(30, check_count, least=2)

    def prepare(self, problem: Problem) -> Tuner:
        found = self.posterior(problem)
        start = BlockDraws(
            label_free_likelihood(problem), 1.0, found.posteriors, 1.0, self.draws, problem.seed
        )
        few, small = pilot(problem, found.posteriors)
        trial = replace(start, variance_scale=small, draws=_PILOT_DRAWS).outputs(few, problem.runner)
        unit = small * unit_scale(start.likelihood, start.likelihood.centre(trial).var(0))

        @cache
        def drawn(rung: int) -> Candidate:
            predictor = replace(start, variance_scale=unit * _STEP**rung)
            diagnostics = found.diagnostics | {"variance_scale": predictor.variance_scale}
            return Candidate(problem, Fit(predictor, diagnostics, found.warnings))

        def tune(folds: tuple[int, ...]) -> Fit:
            rows, sharpness = problem.rows_of(folds), temperature_on(problem, folds)[0].sharpness
            likelihood = problem.likelihood_on(folds)

            @cache
            def candidate(rung: int) -> Candidate:
                if (tried := drawn(rung)).predictor.likelihood is likelihood:
                    return tried
                predictor = replace(tried.predictor, likelihood=likelihood)  # with these folds' noise
                return Candidate(problem, replace(tried.fit, predictor=predictor), tried.outputs)

            def loss(rung: int) -> float:
                return candidate(rung).search(rows, sharpness)[0]

            rung, way = (0, 1) if loss(0) < loss(-1) else (-1, -1)
            while rung + way in _RUNGS and loss(rung + way) < loss(rung):
                rung += way
            return tune_sharpness(problem, [candidate(rung)])(folds)

        return tune
