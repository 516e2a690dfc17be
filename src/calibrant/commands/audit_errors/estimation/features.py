"""What may predict a failure: words, length and metadata. And the predictor's own signals of doubt."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import sparse, special
from sklearn.feature_extraction.text import CountVectorizer

from calibrant.commands.audit_errors.estimation.matrices import side_by_side
from calibrant.data.cells import as_number, as_text, is_blank

_LEAST_LABELLED = 5
"""A word or value is examined if so many labelled rows have it, and so many lack it."""
_MOST_WORDS = 2000
_MOST_VALUES = 200  # of one column
_DOUBT_QUANTILES = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8)


@dataclass(frozen=True)
class Feature:
    """A `word` or `value` is present or not. A `number` is per standard deviation, and `length` per doubling."""

    kind: Literal["word", "value", "number", "length"]
    name: str
    column: str | None = None

    @property
    def is_flag(self) -> bool:
        return self.kind in ("word", "value")


@dataclass(frozen=True)
class Features:
    names: list[Feature]
    matrix: sparse.csc_array

    @staticmethod
    def joined(parts: Sequence["Features"], rows: int) -> "Features":
        matrix = side_by_side(sparse.csc_array((rows, 0)), *(part.matrix for part in parts))
        return Features([name for part in parts for name in part.names], matrix)

    def common(self, labelled: np.ndarray, most: int) -> "Features":
        """The flags with enough labelled rows on both sides, up to the `most` frequent."""
        counts = self.matrix.T @ labelled.astype(float)
        support = np.minimum(counts, labelled.sum() - counts)
        kept = np.sort(np.argsort(-support, kind="stable")[: min(most, (support >= _LEAST_LABELLED).sum())])
        return Features([self.names[index] for index in kept], self.matrix[:, kept])


def text_features(texts: Sequence[str], labelled: np.ndarray) -> Features:
    parts = [_measure(Feature("length", "length"), np.log2([max(len(text), 1) for text in texts]))]
    counter = CountVectorizer(binary=True, token_pattern=r"\w+", dtype=np.float64)
    with suppress(ValueError):  # No text has a word.
        matrix = sparse.csc_array(counter.fit_transform(texts))
        words = Features([Feature("word", word) for word in counter.get_feature_names_out()], matrix)
        parts.append(words.common(labelled, _MOST_WORDS))
    return Features.joined(parts, len(texts))


def column_features(column: str, cells: Sequence[Any], labelled: np.ndarray) -> Features:
    """Numbers and ISO dates are one feature, with a flag for blanks. Anything else is a flag for each value."""
    blank = np.array([is_blank(cell) for cell in cells])
    values = _as_numbers([cell for cell in cells if not is_blank(cell)])
    if values is None or len(np.unique(values)) <= 2:
        return value_flags(column, [as_text(cell).strip() for cell in cells], labelled)
    scaled = np.zeros(len(cells))
    scaled[~blank] = (values - values.mean()) / values.std()
    gaps = Features([Feature("value", "", column)], sparse.csc_array(blank[:, None].astype(float)))
    return Features.joined(
        [_measure(Feature("number", column, column), scaled), gaps.common(labelled, 1)], len(cells)
    )


def value_flags(column: str, values: Sequence[str], labelled: np.ndarray) -> Features:
    """The commonest value has no flag: the others are measured against it."""
    codes, names = pd.factorize(np.array(values, dtype=object))
    matrix = sparse.csc_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))
    others = np.delete(np.arange(len(names)), np.bincount(codes).argmax())
    flags = Features([Feature("value", names[code], column) for code in others], matrix[:, others])
    return flags.common(labelled, _MOST_VALUES)


def doubt_signals(confidence: np.ndarray, others: Mapping[str, np.ndarray]) -> np.ndarray:
    """Confidence as it is, as log-odds and as steps, since reviews often start at a cut-off. Then `others`."""
    odds = special.logit(confidence.clip(1e-6, 1 - 1e-6))
    steps = [confidence <= edge for edge in np.unique(np.quantile(confidence, _DOUBT_QUANTILES))]
    return np.column_stack([confidence, odds, *steps, *others.values()]).astype(np.float64)


def _measure(feature: Feature, values: np.ndarray) -> Features:
    column = sparse.csc_array(values[:, None])
    return Features([feature], column) if np.ptp(values) else Features([], column[:, :0])


def _as_numbers(cells: Sequence[Any]) -> np.ndarray | None:
    numbers = np.array([as_number(cell) for cell in cells], dtype=np.float64)
    if np.isfinite(numbers).all():
        return numbers
    with suppress(ValueError, OverflowError):
        moments = pd.to_datetime([as_text(cell) for cell in cells], format="ISO8601", utc=True)
        return None if moments.hasnans else np.asarray((moments - moments[0]).total_seconds())
    return None
