"""Monte Carlo dropout (Gal and Ghahramani 2016) through the whole model."""

from dataclasses import dataclass

from torch import Tensor

from calibrant.core.encoded import Encoded, Runner
from calibrant.core.method import Fit, Method, Problem, Tuner
from calibrant.core.settings import check_count, checked
from calibrant.methods.sharpness import Candidate, Redrawn, tune_sharpness


@dataclass(frozen=True)
class DropoutPasses(Redrawn, tag="dropout-passes"):
    draws: int
    seed: int

    def outputs(self, rows: Encoded, runner: Runner | None) -> Tensor:
        assert runner is not None and rows.inputs is not None
        return runner.dropout_logits(rows.inputs, self.draws, self.seed)


@dataclass(frozen=True, kw_only=True)
class MCDropoutFull(Method):
    """Average the probabilities of `draws` passes with all of the model's dropout on."""

    draws: int = checked(30, check_count, least=2)

    def prepare(self, problem: Problem) -> Tuner:
        fit = Fit(DropoutPasses(problem.likelihood, 1.0, self.draws, problem.seed))
        return tune_sharpness(problem, [Candidate(problem, fit)])
