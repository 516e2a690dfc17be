"""The methods that need only scores, as a scikit-learn estimator."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, check_cv
from sklearn.utils import _safe_indexing, check_random_state, get_tags, indexable
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    _check_method_params,
    _check_sample_weight,
    check_is_fitted,
    column_or_1d,
    has_fit_parameter,
)

from calibrant.core.encoded import Encoded
from calibrant.core.errors import InputError
from calibrant.core.likelihood import Bernoulli, Categorical
from calibrant.core.method import Fit, FittedMethod, Method, Problem
from calibrant.data import assign_folds
from calibrant.engine.choices import choice_of
from calibrant.engine.parts import FOLDS
from calibrant.methods.registry import ENTRIES
from calibrant.methods.scaling.floor import Floor, Floored
from calibrant.methods.scaling.shifted import Shifted, fit_shifted
from calibrant.methods.scaling.temperature import Temperature
from calibrant.sources.estimator.class_scores import ClassScores, per_class

_MOST_COPIES = 100_000
_Calibration = Callable[[np.ndarray], np.ndarray]


class CalibratedClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """Calibrate a binary or multi-class `estimator`, which by default is a logistic regression.

    `method` is any that needs only scores. The default is one scale, and an offset for each class. It is fitted
    on out-of-fold scores from `cv`, and the estimator on all rows. An estimator that is already trained goes in
    a `FrozenEstimator`: then all rows are for the method.
    """

    def __init__(
        self, estimator: Any = None, *, method: Any = None, cv: Any = None, random_state: Any = 0
    ) -> None:
        self.estimator = estimator
        self.method = method
        self.cv = cv
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """`sample_weight` weighs both fits. `groups` goes to `cv`, and other `params` to the estimator."""
        choice, y = None if self.method is None else choice_of(self.method), column_or_1d(y, warn=True)
        if choice and choice.entry.needs != "logits":
            known = ", ".join(name for name, entry in ENTRIES.items() if entry.needs == "logits")
            raise InputError(
                f"{choice.entry.name} needs a PyTorch model. Use calibrant.fit, or one of {known}."
            )
        check_classification_targets(y)
        X, y = indexable(X, y)
        weights = _check_sample_weight(sample_weight, y, dtype=np.float64, ensure_non_negative=True)
        fitting, splitting = self._routed(None if sample_weight is None else weights, params)
        self.estimator_ = clone(self._inner()).fit(X, y, **fitting)
        self.classes_ = np.asarray(self.estimator_.classes_)
        kind = "binary" if len(self.classes_) == 2 else "multiclass"
        if choice and kind not in choice.entry.tasks:
            raise InputError(f"{choice.entry.name} is not for a {kind} task. Choose another method.")
        codes, self._scorer = self._codes(y), ClassScores.of(self.estimator_, X)
        if self._is_frozen():
            rows, scores = np.arange(len(y)), self._scorer(X)
        else:
            rows, scores = self._out_of_fold(X, y, fitting, splitting)
        if not weights[rows].any():
            raise InputError("Every held-out row has a sample_weight of zero. Give some a weight above 0.")
        held_out = scores, codes[rows], weights[rows]
        self._calibrate = (
            self._fit_default(*held_out) if choice is None else self._fit_chosen(choice.method, *held_out)
        )
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(self.estimator_, name):
                setattr(self, name, getattr(self.estimator_, name))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._calibrate(self._scorer(X))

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

    def _routed(self, weights: np.ndarray | None, params: dict[str, Any]) -> tuple[Any, Any]:
        """The arguments of the estimator's `fit`, and of the splitter's `split`."""
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", sample_weight=weights, **params)
            return routed.estimator.fit, routed.splitter.split
        splitting = {"groups": params.pop("groups", None)}
        if weights is not None and has_fit_parameter(self._inner(), "sample_weight"):
            params["sample_weight"] = weights
        elif weights is not None and not self._is_frozen():
            name = type(self._inner()).__name__
            warnings.warn(
                f"{name} takes no sample_weight, so only the calibration is weighted.", stacklevel=3
            )
        return params, splitting

    def _out_of_fold(
        self, X: Any, y: np.ndarray, fitting: Any, splitting: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows that `cv` holds out, and their scores. A fold that would train without a class gives none."""
        cv, held_out, parts = check_cv(self.cv, y, classifier=True), [], []
        if splitting.get("groups") is not None and isinstance(self.cv, int | None):
            cv = StratifiedGroupKFold(cv.n_splits)
        for train, test in cv.split(X, y, **splitting):
            if len(np.unique(y[train])) == len(self.classes_):
                known, params = _safe_indexing(X, train), _check_method_params(X, fitting, train)
                fitted = clone(self._inner()).fit(known, y[train], **params)
                parts.append(ClassScores.of(fitted, known)(_safe_indexing(X, test)))
                held_out.append(np.arange(len(y))[test])
        if not parts or len(np.unique(y[np.concatenate(held_out)])) < 2:
            raise InputError(
                "The folds of cv that train on every class hold out fewer than two classes. Give more rows of "
                "each class, or another cv."
            )
        return np.concatenate(held_out), np.concatenate(parts)

    def _fit_default(self, scores: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> _Calibration:
        """Probabilities of exactly 0 first get the floor that `temperature` finds for them."""
        found = self._fit_method(Temperature(), scores, codes, weights).predictor
        floor = found.floor if isinstance(found, Floored) else None
        return _Default(floor, fit_shifted(_raised(floor, scores), codes, weights))

    def _fit_chosen(self, method: Method, *held_out: np.ndarray) -> _Calibration:
        fit = self._fit_method(method, *held_out)
        for warning in fit.warnings:
            warnings.warn(warning, stacklevel=3)
        return _Fitted(fit.predictor)

    def _fit_method(self, method: Method, scores: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> Fit:
        seed, binary = int(check_random_state(self.random_state).randint(2**31)), scores.shape[1] == 2
        rows = _copies(weights, np.lexsort((scores[np.arange(len(codes)), codes] - scores.mean(1), codes)))
        codes = codes[rows]
        targets = torch.from_numpy(codes[:, None].astype(np.float32) if binary else codes)
        folds = torch.from_numpy(assign_folds(rows, codes, FOLDS, seed))
        val = Encoded(_logits(scores[rows]), targets=targets)
        problem = Problem(Bernoulli() if binary else Categorical(), val, folds, seed=seed)
        with torch.no_grad():
            return method.prepare(problem)(problem.all_folds)

    def get_metadata_routing(self) -> MetadataRouter:
        inner = (
            self._inner().set_fit_request(sample_weight=True) if self.estimator is None else self.estimator
        )
        return (
            MetadataRouter(owner=type(self).__name__)
            .add_self_request(self)
            .add(estimator=inner, method_mapping=MethodMapping().add(caller="fit", callee="fit"))
            .add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self._inner()).input_tags
        return tags


@dataclass(frozen=True)
class _Fitted:
    predictor: FittedMethod

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        probs = self.predictor.predict(Encoded(_logits(scores))).mean.numpy()
        return np.hstack([1 - probs, probs]) if probs.shape[1] == 1 else probs


@dataclass(frozen=True)
class _Default:
    floor: Floor | None
    shifted: Shifted

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        return self.shifted(_raised(self.floor, scores))


def _raised(floor: Floor | None, scores: np.ndarray) -> np.ndarray:
    return scores if floor is None else per_class(floor(_logits(scores)).numpy())


def _logits(scores: np.ndarray) -> torch.Tensor:
    return torch.tensor(scores[:, 1:] - scores[:, :1] if scores.shape[1] == 2 else scores)


def _copies(weights: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Rows, repeated in proportion to their weights. What rounding leaves over passes to the next in `order`."""
    unit = max(weights[weights > 0].min(), weights.sum() / max(_MOST_COPIES, len(weights)))
    counts = np.diff(np.round(np.cumsum(weights[order] / unit)), prepend=0).astype(int)
    return np.sort(np.repeat(order, counts))
