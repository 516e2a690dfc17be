"""The model as it is."""

from dataclasses import dataclass

from calibrant.core.encoded import Encoded, Runner
from calibrant.core.likelihood import Likelihood
from calibrant.core.method import Fit, FittedMethod, Method, Problem, Tuner
from calibrant.core.prediction import Prediction


@dataclass(frozen=True)
class Unchanged(FittedMethod, tag="unchanged"):
    likelihood: Likelihood

    def predict(self, rows: Encoded, runner: Runner | None = None) -> Prediction:
        return self.likelihood.point(rows.logits)


@dataclass(frozen=True, kw_only=True)
class MAP(Method):
    """The model's own output. A regressor's variance is that of its residuals on train, or else on val."""

    def prepare(self, problem: Problem) -> Tuner:
        return lambda folds: Fit(Unchanged(problem.likelihood_on(folds)))
