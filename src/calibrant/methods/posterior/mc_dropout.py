"""Monte Carlo dropout (Gal and Ghahramani 2016) on the head's input."""

from dataclasses import dataclass

import torch

from calibrant.core.errors import NotApplicable
from calibrant.core.method import Fit, Method, Problem, Tuner
from calibrant.core.settings import check_count, check_number, checked
from calibrant.methods.posterior.predictors import HeadDraws
from calibrant.methods.sharpness import Candidate, tune_sharpness


@dataclass(frozen=True, kw_only=True)
class MCDropout(Method):
    """Average over `draws` fixed masks on the features. `rate` defaults to the model's own."""

    rate: float | None = checked(None, check_number, below=1)
    draws: int = checked(64, check_count, least=2)

    def prepare(self, problem: Problem) -> Tuner:
        assert problem.head is not None
        rate = self.rate or (problem.runner.head_dropout if problem.runner else 0.0)
        if not rate:
            raise NotApplicable(
                "The model has no dropout before its head. Set this method's `rate` to add some."
            )
        kept = torch.rand(self.draws, 1, problem.head.shape[1], generator=problem.generator()) >= rate
        masks = kept.to(problem.head.dtype) / (1 - rate)
        masks[..., -1] = 1  # the bias is never dropped
        fit = Fit(HeadDraws(problem.likelihood, 1.0, problem.head * masks), {"rate": rate})
        return tune_sharpness(problem, [Candidate(problem, fit)])
