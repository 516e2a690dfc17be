"""Deep ensembles (Lakshminarayanan, Pritzel and Blundell 2017)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from calibrant.core.encoded import Encoded, Runner
from calibrant.core.errors import NotApplicable
from calibrant.core.method import Fit, Method, Problem, Tuner
from calibrant.methods.sharpness import Candidate, Sharpened, tune_sharpness


@dataclass(frozen=True)
class MemberAverage(Sharpened, tag="member-average"):
    models: int
    reads_members: ClassVar[bool] = True

    @property
    def passes(self) -> int:
        return self.models

    def outputs(self, rows: Encoded, runner: Runner | None) -> Tensor:
        assert rows.members is not None
        return torch.cat([rows.logits[None], rows.members.transpose(0, 1)])


@dataclass(frozen=True, kw_only=True)
class DeepEnsemble(Method):
    """Average the probabilities of the model and of the separately trained members given with it."""

    def prepare(self, problem: Problem) -> Tuner:
        if problem.val.members is None:
            raise NotApplicable("It needs separately trained models. Add each with --member.")
        fit = Fit(MemberAverage(problem.likelihood, 1.0, 1 + problem.val.members.shape[1]))
        return tune_sharpness(problem, [Candidate(problem, fit)])
