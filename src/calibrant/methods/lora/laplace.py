"""Laplace-LoRA (Yang et al. 2023, arXiv 2308.13111): a Gaussian around an adapter, and a linearised model."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from calibrant.core.encoded import Encoded, Runner
from calibrant.core.errors import InputError, NotApplicable
from calibrant.core.likelihood import Gaussian, Likelihood
from calibrant.core.method import Fit, Problem, SharedWork, Tuner
from calibrant.core.prediction import Prediction
from calibrant.core.privacy import FEWEST_ROWS
from calibrant.core.settings import check_count, check_flag, check_number, checked
from calibrant.methods.gauss_newton import label_free_likelihood
from calibrant.methods.lora.base import AdapterMethod
from calibrant.methods.lora.curvature import AdapterFactor, covariances, evidence_prior, fit_factors
from calibrant.methods.sharpness import Candidate, Sharpened, antithetic_normal, tune_sharpness
from calibrant.models.adapters.lora import adapter_layers
from calibrant.models.internals.interior import Interior

# The priors that val chooses among, as the variance that each alone gives a logit (in a regressor's noise).
_LADDER = tuple(10 ** (power / 2) for power in range(-2, 8))
_GAUGE_ROWS = 16
_MEMORY_GIB = 4.0


@dataclass(frozen=True)
class LinearisedAdapter(Sharpened, tag="linearised-adapter"):
    """Logits ~ N(f(x), J(H + τI)⁻¹Jᵀ). `noise` holds the standard normal draws, (draws, width)."""

    factors: tuple[AdapterFactor, ...]
    prior_precision: float
    noise: Tensor
    reruns_model: ClassVar[bool] = True

    @property
    def passes(self) -> int:
        """One forward, and one backward for each output."""
        return 1 + self.noise.shape[1]

    def outputs(self, rows: Encoded, runner: Runner | None) -> Tensor:
        assert runner is not None and rows.inputs is not None
        with runner.interior(rows.inputs) as inside:
            width, priors = rows.logits.shape[1], [self.prior_precision]
            found = covariances(inside, rows.inputs, width, self.factors, priors)
        return _with_root(rows.logits, found[0])

    def link(self, outputs: Tensor, decompose: bool) -> Prediction:
        """A softmax is averaged over draws, which keeps the covariance between classes."""
        mean, root = outputs[0], outputs[1:]
        if self.likelihood.coupled:
            draws = mean + torch.tensordot(self.noise.to(root), root, 1)
            return self.likelihood.mixture(draws, self.sharpness, decompose=decompose)
        noise = self.noise if decompose else None
        return self.likelihood.gaussian(mean, root.square().sum(0), self.sharpness, noise=noise)


def _with_root(mean: Tensor, covariance: Tensor) -> Tensor:
    """The mean above the symmetric square root, which a singular covariance has too: (1 + width, rows, width)."""
    values, vectors = torch.linalg.eigh(covariance.double())
    root = vectors * values.clamp_min(0).sqrt()[:, None] @ vectors.mT
    return torch.cat([mean[None], root.transpose(0, 1).to(mean)])


@dataclass(frozen=True, kw_only=True)
class LaplaceLoRA(AdapterMethod):
    """Kronecker curvature for each A and B, whose wide factor keeps `rank` directions.

    Val tunes a scale on the logits, and the prior precision unless `prior_precision` gives it. With `evidence`
    the prior maximises the marginal likelihood and there is no scale. `draws` counts draws of the logits.
    """

    rank: int = checked(10, check_count)
    prior_precision: float | None = checked(None, check_number)
    evidence: bool = checked(False, check_flag)
    draws: int = checked(512, check_count, least=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.evidence and self.prior_precision is not None:
            raise InputError("evidence chooses the prior, but prior_precision gives one. Remove either.")

    def prepare(self, problem: Problem) -> Tuner:
        val, width = problem.val, problem.val.logits.shape[1]
        tried = 1 if self.evidence or self.prior_precision else len(_LADDER)
        needed = 8 * len(val) * width**2 * tried / 2**30
        if needed > _MEMORY_GIB:
            raise NotApplicable(
                f"The covariances of {width:,} outputs on {len(val):,} val rows would take {needed:,.1f} GiB. "
                "Give fewer val rows, or a `prior_precision`."
            )
        site = _with_train(problem)
        assert problem.runner is not None and val.inputs is not None
        assert site.train is not None and site.train.inputs is not None
        # More could span the rows.
        rank = min(self.rank, int(len(set(site.train.inputs.ids())) / FEWEST_ROWS))
        with problem.runner.interior(val.inputs) as inside:
            factors = fit_factors(inside, site.train.inputs, site.likelihood, rank, problem.seed)
            priors = self._priors(inside, site.train, site.likelihood, factors)
            found = covariances(inside, val.inputs, width, factors, priors)
        noise = antithetic_normal(self.draws, (width,), problem.generator(), val.logits)
        fits = [
            Fit(LinearisedAdapter(site.likelihood, 1.0, factors, prior, noise), {"prior_precision": prior})
            for prior in priors
        ]
        outputs = [_with_root(val.logits, covariance) for covariance in found]
        if not self.evidence:
            return tune_sharpness(site, [Candidate(site, *pair) for pair in zip(fits, outputs, strict=True)])

        def untuned(folds: tuple[int, ...]) -> Fit:
            only = LinearisedAdapter(problem.likelihood_on(folds), 1.0, factors, priors[0], noise)
            return Fit(only, fits[0].diagnostics, (), lambda held: only.finish(outputs[0][:, held]))

        return untuned

    def _priors(
        self, inside: Interior, rows: Encoded, likelihood: Likelihood, factors: tuple[AdapterFactor, ...]
    ) -> list[float]:
        if self.prior_precision is not None:
            return [float(self.prior_precision)]
        if self.evidence:
            matrices = [matrix for layer in adapter_layers(inside.module) for matrix in (layer.a, layer.b)]
            return [evidence_prior(factors, sum(matrix.square().sum().item() for matrix in matrices))]
        assert rows.inputs is not None
        sample = rows.inputs.take(range(0, len(rows), -(-len(rows) // _GAUGE_ROWS)))
        flat = [replace(factor, values=torch.zeros_like(factor.values)) for factor in factors]
        under_unit_prior = covariances(inside, sample, rows.logits.shape[1], flat, [1.0])[0]
        unit = likelihood.noise if isinstance(likelihood, Gaussian) else 1.0
        gauge = max((under_unit_prior.diagonal(0, 1, 2) / unit).mean().item(), 1e-12)
        return [gauge / variance for variance in _LADDER]


def _with_train(problem: Problem) -> Problem:
    """With no train split, val's inputs give the curvature, which needs no label.

    A regressor's noise then starts as the variance of its own predictions, and the tuned scale corrects it.
    """
    if problem.train is not None:
        return problem
    train = replace(problem.val, targets=None)
    return replace(problem, likelihood=label_free_likelihood(problem), train=train, shared=SharedWork())
