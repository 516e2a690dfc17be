"""Structured vector scaling, as in probmetrics."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from calibrant.core.method import Fit, Method, Problem, Tuner, unconverged
from calibrant.core.settings import check_number, checked
from calibrant.methods.scaling.affine import Affine, AffineFit, log_scores
from calibrant.methods.scaling.floor import floored
from calibrant.methods.scaling.temperature import temperature_on


@dataclass(frozen=True, kw_only=True)
class Vector(Method):
    """After temperature scaling, link((1 + v) ⊙ x + b), at a cost `penalty` · (k/n)(‖v‖² + ‖b‖²).

    Each label of a multi-label task has all n rows to learn from, not n/k, so there the factor k is dropped.
    """

    penalty: float = checked(1.0, check_number)
    diagonal: ClassVar[bool] = True

    def costs(self, classes: int, own: int) -> Tensor:
        """Each weight's cost, given that of a class's `own` scale and offset."""
        return torch.full((classes, 2), own, dtype=torch.float64)

    @floored
    def prepare(self, problem: Problem) -> Tuner:
        classes = problem.val.logits.shape[1]
        costs = self.costs(classes, classes if problem.likelihood.coupled else 1)

        def tune(folds: tuple[int, ...]) -> Fit:
            rows, (base, _) = problem.rows_of(folds), temperature_on(problem, folds)
            x = log_scores(base, problem.val.logits[rows])
            fit = AffineFit(base.likelihood, x, problem.val.y[rows], diagonal=self.diagonal)
            best = fit.solve(self.penalty * costs / len(rows))
            return Fit(Affine(base, best.point, self.diagonal), warnings=unconverged(best))

        return tune
