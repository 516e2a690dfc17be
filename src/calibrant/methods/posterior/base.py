"""What the methods that approximate the head's posterior have in common."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from calibrant.core.method import Fit, Method, Problem, Tuner
from calibrant.core.settings import check_number
from calibrant.methods.posterior.landscape import Landscape, Site
from calibrant.methods.posterior.predictors import HeadDraws
from calibrant.methods.sharpness import Candidate, tune_sharpness


@dataclass(frozen=True, kw_only=True)
class HeadMethod(Method):
    """Approximates exp(−λ Σ loss) · N(W₀, I/τ), where λ is `tempering` and τ is `prior_precision`.

    With a train split the posterior is fitted there once, and a scale on its logits is tuned on val. Without
    one it is fitted on the val folds, whose rows the model never saw, and needs no scale.
    """

    prior_precision: float | None = None
    tempering: float = 1.0

    def __post_init__(self) -> None:
        check_number("prior_precision", self.prior_precision, optional=True)
        check_number("tempering", self.tempering)

    @abstractmethod
    def approximate(self, landscape: Landscape, generator: torch.Generator) -> Fit: ...

    def locate(self, problem: Problem, site: Site) -> Landscape:
        return site.at_mode(problem)

    def candidates(self, problem: Problem, landscape: Landscape) -> list[Candidate]:
        """The fits on train that val chooses between."""
        return [Candidate(problem, self.described(landscape, problem))]

    def described(self, landscape: Landscape, problem: Problem) -> Fit:
        fit = self.approximate(landscape, problem.generator())
        diagnostics = {"prior_precision": landscape.energy.precision} | fit.diagnostics
        return replace(fit, diagnostics=diagnostics, warnings=landscape.warnings + fit.warnings)

    def prepare(self, problem: Problem) -> Tuner:
        def landscape(folds: tuple[int, ...] | None) -> Landscape:
            return self.locate(problem, Site(folds, self.prior_precision, self.tempering))

        if problem.train is None:
            return lambda folds: self.described(landscape(folds), problem)
        return tune_sharpness(problem, self.candidates(problem, landscape(None)))


def fit_of_draws(
    landscape: Landscape, weights: Tensor, warnings: tuple[str, ...] = (), **diagnostics: Any
) -> Fit:
    return Fit(HeadDraws(landscape.energy.likelihood, 1.0, weights), diagnostics, warnings)
