"""Questions as a split, and with their answers as the rows of `Encoded`."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from calibrant.data.questions.judges import Question
from calibrant.models.qa.evidence import Answered
from calibrant.sources.rows import Split


@dataclass(frozen=True)
class Questions(Split):
    """Its rows' targets are the questions with their reference answers. Right or wrong comes with the pass."""

    inputs: Answered
    by_passage: bool

    def ids(self) -> list[str]:
        """The questions about one passage are not independent."""
        return [
            hashlib.sha256(question.context.encode()).hexdigest()
            if self.by_passage and question.context
            else own
            for question, own in zip(self.inputs.questions, self.inputs.ids(), strict=True)
        ]

    @property
    def targets(self) -> Tensor | None:
        return None

    @property
    def strata(self) -> np.ndarray:
        return np.array([not question.answers for question in self.inputs.questions], dtype=np.int64)

    @property
    def references(self) -> Sequence[Question] | None:
        return None if self.rows.targets is None else self.rows.targets.tolist()
