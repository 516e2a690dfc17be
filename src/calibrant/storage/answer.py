"""What a saved question-answering predictor holds."""

from dataclasses import dataclass

from calibrant.core.records import Record
from calibrant.data.qa import QuestionColumns
from calibrant.decisions.certify import Certificate
from calibrant.methods.qa.score import AnswerScore
from calibrant.models.qa.evidence import Reading
from calibrant.storage.package import ModelReference


@dataclass(frozen=True)
class AnswerPackage(Record, tag="qa-package"):
    """`certificate` holds a threshold on the score's log odds. `models` is the model and then any members.

    `judge` says what "right" meant in the fit, and `seed` fixes the dropout masks.
    """

    method: str
    score: AnswerScore
    certificate: Certificate | None
    reading: Reading
    judge: str
    columns: QuestionColumns
    seed: int
    models: tuple[ModelReference, ...]
