"""Monte Carlo temperature scaling, a baseline from the literature on Bayesian LoRA."""

from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.core.encoded import Encoded, Runner
from calibrant.core.errors import InputError
from calibrant.core.likelihood import Likelihood
from calibrant.core.method import Fit, FittedMethod, Method, Problem, Tuner
from calibrant.core.prediction import Prediction
from calibrant.core.settings import check_count, check_number, checked


@dataclass(frozen=True)
class TemperatureDraws(FittedMethod, tag="temperature-draws"):
    likelihood: Likelihood
    temperatures: Tensor

    def predict(self, rows: Encoded, runner: Runner | None = None) -> Prediction:
        return self.likelihood.mixture(rows.logits.double() / self.temperatures[:, None, None])


@dataclass(frozen=True, kw_only=True)
class MCTemperature(Method):
    """Average link(z / T) over `draws` temperatures drawn uniformly from [`low`, `high`].

    Nothing is tuned. With the published range no confidence falls, so it cannot cure overconfidence.
    """

    draws: int = checked(10, check_count)
    low: float = checked(0.1, check_number)
    high: float = checked(1.0, check_number)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low > self.high:
            raise InputError(f"low is {self.low} and high is {self.high}. Swap them.")

    def prepare(self, problem: Problem) -> Tuner:
        uniform = torch.rand(self.draws, generator=problem.generator(), dtype=torch.float64)
        fit = Fit(TemperatureDraws(problem.likelihood, self.low + (self.high - self.low) * uniform))
        return lambda folds: fit
