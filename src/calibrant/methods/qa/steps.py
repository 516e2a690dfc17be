"""The steps of many answers laid end to end, and the way back to one number an answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.models.qa.evidence import Answer


@dataclass(frozen=True)
class StepsByAnswer:
    """`owner` gives each step's answer, and `lengths` each answer's number of steps."""

    owner: Tensor
    lengths: Tensor

    @staticmethod
    def of(answers: Sequence[Answer]) -> "StepsByAnswer":
        lengths = torch.tensor([len(answer.candidates) for answer in answers])
        return StepsByAnswer(torch.repeat_interleave(lengths), lengths)

    def mean(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.lengths)).index_add(0, self.owner, values) / self.lengths

    def doubts(self, name: str, values: Tensor) -> dict[str, Tensor]:
        """Minus the log of an uncertainty's mean, and of its maximum, over each answer's steps."""
        most = values.new_zeros(len(self.lengths)).scatter_reduce(0, self.owner, values, "amax")
        return {f"mean-{name}": -(self.mean(values) + 1e-8).log(), f"max-{name}": -(most + 1e-8).log()}
