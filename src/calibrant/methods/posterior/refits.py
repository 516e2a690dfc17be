"""Ensembles of heads, each the minimum of its own perturbed energy."""

from abc import abstractmethod
from dataclasses import dataclass

import torch

from calibrant.core.method import Fit, unconverged
from calibrant.core.settings import check_count, checked
from calibrant.methods.posterior.base import HeadMethod, fit_of_draws
from calibrant.methods.posterior.energy import Energy
from calibrant.methods.posterior.landscape import Landscape


@dataclass(frozen=True, kw_only=True)
class Refits(HeadMethod):
    """The loss is convex, so different starts would reach one head: each of `members` needs its own problem."""

    members: int = checked(10, check_count, least=2)

    @abstractmethod
    def perturb(self, energy: Energy, generator: torch.Generator) -> Energy: ...

    def approximate(self, landscape: Landscape, generator: torch.Generator) -> Fit:
        start = landscape.point.repeat(self.members, 1, 1)
        best = self.perturb(landscape.energy, generator).minimum(start, landscape.curvature)
        return fit_of_draws(landscape, best.point, unconverged(best))
