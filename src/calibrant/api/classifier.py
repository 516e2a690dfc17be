"""The methods that need only scores, as a scikit-learn estimator."""

import warnings
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing, check_random_state, get_tags, indexable
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from calibrant.core.encoded import Encoded
from calibrant.core.errors import InputError
from calibrant.core.likelihood import PROBABILITY_FLOOR, Bernoulli, Categorical
from calibrant.core.method import Problem
from calibrant.data import assign_folds
from calibrant.methods.registry import ENTRIES
from calibrant.workflows.choices import choice_of
from calibrant.workflows.layout import FOLDS


class CalibratedClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """Calibrate a binary or multi-class `estimator` with a `method` that needs only scores.

    The method is fitted on out-of-fold scores from `cv`, and the estimator on all rows. An estimator that is
    already trained goes in a `FrozenEstimator`: then all rows are for the method. The default is a logistic
    regression.
    """

    def __init__(
        self, estimator: Any = None, *, method: Any = "temperature", cv: Any = None, random_state: Any = 0
    ) -> None:
        self.estimator = estimator
        self.method = method
        self.cv = cv
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        choice, y = choice_of(self.method), column_or_1d(y, warn=True)
        if choice.entry.needs != "logits":
            known = ", ".join(name for name, entry in ENTRIES.items() if entry.needs == "logits")
            raise InputError(
                f"{choice.entry.name} needs a PyTorch model. Use calibrant.fit, or one of {known}."
            )
        check_classification_targets(y)
        X, y = indexable(X, y)
        self.estimator_ = clone(self._inner()).fit(X, y)
        self.classes_ = np.asarray(self.estimator_.classes_)
        kind = "binary" if len(self.classes_) == 2 else "multiclass"
        if kind not in choice.entry.tasks:
            raise InputError(f"{choice.entry.name} is not for a {kind} task. Choose another method.")
        codes = self._codes(y)
        logits = self._logits(self.estimator_, X) if self._is_frozen() else self._out_of_fold(X, y)
        seed = int(check_random_state(self.random_state).randint(2**31))
        targets = torch.from_numpy(codes[:, None].astype(np.float32) if kind == "binary" else codes)
        folds = torch.from_numpy(assign_folds(np.arange(len(y)), codes, FOLDS, seed))
        likelihood = Bernoulli() if kind == "binary" else Categorical()
        problem = Problem(likelihood, Encoded(logits, targets=targets), folds, seed=seed)
        with torch.no_grad():
            fit = choice.method.prepare(problem)(problem.all_folds)
        for warning in fit.warnings:
            warnings.warn(warning, stacklevel=2)
        self._predictor = fit.predictor
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(self.estimator_, name):
                setattr(self, name, getattr(self.estimator_, name))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        probs = self._predictor.predict(Encoded(self._logits(self.estimator_, X))).mean.numpy()
        return np.hstack([1 - probs, probs]) if probs.shape[1] == 1 else probs

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def _inner(self) -> Any:
        return LogisticRegression() if self.estimator is None else self.estimator

    def _is_frozen(self) -> bool:
        return isinstance(self.estimator, FrozenEstimator)

    def _codes(self, labels: np.ndarray) -> np.ndarray:
        places = {label: place for place, label in enumerate(self.classes_.tolist())}
        for label in set(labels.tolist()) - places.keys():
            raise InputError(
                f"y holds {label!r}, which is not among the estimator's classes. Correct those rows."
            )
        return np.array([places[label] for label in labels.tolist()], dtype=np.int64)

    def _out_of_fold(self, X: Any, y: np.ndarray) -> torch.Tensor:
        parts, order = [], []
        for train, test in check_cv(self.cv, y, classifier=True).split(X, y):
            if len(np.unique(y[train])) < len(self.classes_):
                raise InputError(
                    "A fold of cv trains without one of the classes. Give 2 or more rows of each."
                )
            fitted = clone(self._inner()).fit(_safe_indexing(X, train), y[train])
            parts.append(self._logits(fitted, _safe_indexing(X, test)))
            order.append(test)
        if not np.array_equal(np.sort(np.concatenate(order)), np.arange(len(y))):
            raise InputError("cv must hold out each row exactly once. Give a number of folds, or a KFold.")
        return torch.cat(parts)[np.concatenate(order).argsort()]

    def _logits(self, estimator: Any, X: Any) -> torch.Tensor:
        """Decision values where there is one for each class, and otherwise log-probabilities."""
        size, scores = len(self.classes_), None
        if hasattr(estimator, "decision_function"):
            scores = np.asarray(estimator.decision_function(X), dtype=np.float64)
            scores = scores.reshape(len(scores), -1)
        if scores is None or scores.shape[1] != (1 if size == 2 else size):
            if not hasattr(estimator, "predict_proba"):
                raise InputError(f"{estimator!r} gives no score for each class. Use one with predict_proba.")
            scores = np.log(np.asarray(estimator.predict_proba(X), dtype=np.float64).clip(PROBABILITY_FLOOR))
            scores = scores[:, 1:] - scores[:, :1] if size == 2 else scores
        return torch.tensor(scores)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self._inner()).input_tags
        return tags
