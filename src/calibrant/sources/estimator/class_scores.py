"""A classifier's score for each class, whichever way it lays out its decision values."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from calibrant.core.errors import InputError
from calibrant.core.likelihood import PROBABILITY_FLOOR


@dataclass(frozen=True)
class ClassScores:
    """A fitted estimator's score for each class: its decision values, or else its log-probabilities."""

    estimator: Any
    reading: Literal["classes", "pairs", "probabilities"]

    @staticmethod
    def of(estimator: Any, X: Any) -> "ClassScores":
        """Three classes make three pairs, so there the estimator's own answers tell what the columns are."""
        size, width = len(estimator.classes_), 0
        if hasattr(estimator, "decision_function"):
            width = np.reshape(values := estimator.decision_function(X), (len(values), -1)).shape[1]
        by_class, by_pair = ClassScores(estimator, "classes"), ClassScores(estimator, "pairs")
        if width == size == 3:
            answers, classes = estimator.predict(X), np.asarray(estimator.classes_)
            own, voted = (
                (classes[scores.argmax(1)] == answers).sum() for scores in (values, _votes(values, 3))
            )
            return by_pair if voted > own else by_class
        if width == (1 if size == 2 else size):
            return by_class
        if width == size * (size - 1) // 2 > 0:
            return by_pair
        if not hasattr(estimator, "predict_proba"):
            raise InputError(f"{estimator!r} gives no score for each class. Use one with predict_proba.")
        return ClassScores(estimator, "probabilities")

    def __call__(self, X: Any) -> np.ndarray:
        if self.reading == "probabilities":
            return np.log(
                np.asarray(self.estimator.predict_proba(X), dtype=np.float64).clip(PROBABILITY_FLOOR)
            )
        values = np.asarray(self.estimator.decision_function(X), dtype=np.float64)
        values = values.reshape(len(values), -1)
        if self.reading == "pairs":
            return _votes(values, len(self.estimator.classes_))
        return per_class(values)


def _votes(margins: np.ndarray, size: int) -> np.ndarray:
    """Each class's wins among the pairs, with ties broken by the margins, as `SVC` gives under "ovr"."""
    first, second = np.eye(size)[np.array(np.triu_indices(size, 1))]
    total = margins @ (first - second)
    return (margins >= 0) @ first + (margins < 0) @ second + total / (3 * (np.abs(total) + 1))


def per_class(logits: np.ndarray) -> np.ndarray:
    return np.hstack([np.zeros_like(logits), logits]) if logits.shape[1] == 1 else logits
