"""Know an estimator again by its scores for a few made-up rows. A pickle's hash would change with each release.

Each column of those rows is drawn apart from the others, from values that many rows share or from means of many.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from calibrant.core.errors import InputError
from calibrant.core.privacy import FEWEST_ROWS
from calibrant.core.records import Record
from calibrant.sources.estimator.calling import Call, Callee
from calibrant.sources.estimator.features import Features, as_table, row_hashes

_ROWS, _WORDS, _MEANS = 24, 8, 12
_MOST_COLUMNS = 1000
_MOST_SEEN = 2000


@dataclass(frozen=True)
class Probes(Record, tag="estimator-probes"):
    """`columns` is empty where the rows are noise. There are no `scores` if the model cannot be known this way."""

    name: str
    classes: tuple[str, ...] | None
    columns: tuple[tuple[Any, ...], ...] = ()
    scores: Tensor | None = None

    @staticmethod
    def of(callee: Callee, call: Call, features: Features, rows: Any) -> "Probes":
        bare = Probes(callee.name, callee.classes)
        probes = replace(bare, columns=_draw(rows))
        try:
            probes = replace(probes, scores=torch.tensor(call(callee, probes._rows(features))))
        except InputError:
            return bare
        return probes if probes.match(callee, call, features) else bare  # It may be random.

    def match(self, callee: Callee, call: Call, features: Features) -> bool:
        if callee.classes != self.classes:
            return False
        if self.scores is None:
            return callee.name == self.name
        try:
            found, expected = call(callee, self._rows(features)), self.scores.numpy()
        except InputError:
            return False
        spread = np.ptp(np.nan_to_num(expected, posinf=0, neginf=0))
        return found.shape == expected.shape and np.allclose(
            found, expected, 1e-5, 1e-5 * spread, equal_nan=True
        )

    def _rows(self, features: Features) -> Any:
        if not self.columns:
            return _noise(features)
        frame = pd.DataFrame(dict(enumerate(self.columns)), dtype=object)
        frame = frame.set_axis(list(features.names) or frame.columns, axis=1)
        drawn = {
            str(name): tuple(sorted(set(column) - {None}, key=str))
            for name, column in zip(features.names, self.columns, strict=False)
            if features.dtypes[features.names.index(name)] == "category"
        }
        return replace(features, categories=drawn | features.categories).read(as_table(frame, "", "made up"))


def _draw(rows: Any) -> tuple[tuple[Any, ...], ...]:
    if sparse.issparse(rows) or (isinstance(rows, np.ndarray) and rows[0].size > _MOST_COLUMNS):
        return ()
    distinct = np.unique(row_hashes(rows), return_index=True)[1][:_MOST_SEEN]
    frame = pd.DataFrame(rows.reshape(len(rows), -1) if isinstance(rows, np.ndarray) else rows).iloc[distinct]
    random = np.random.default_rng(0)
    pools = (_pool(column.dropna(), random) or [None] for _, column in frame.items())
    return tuple(tuple(pool[at] for at in random.integers(len(pool), size=_ROWS)) for pool in pools)


def _pool(column: pd.Series, random: np.random.Generator) -> list[Any]:
    """Values that each stand for enough rows."""
    if column.dtype.kind == "M":
        return [f"2020-{month:02}-15" for month in range(1, 13)]
    cells = [cell for cell in column.tolist() if isinstance(cell, str | int | float)]
    common = {cell: count for cell, count in Counter(cells).items() if count >= FEWEST_ROWS}
    if 2 * sum(common.values()) >= len(cells) or column.dtype == "category":
        return sorted(common, key=str)
    if any(isinstance(cell, str) for cell in cells):
        uses = Counter(word for cell in cells for word in set(re.findall(r"\w+", str(cell))))
        words = sorted(word for word, count in uses.items() if count >= FEWEST_ROWS)
        if sum(" " in str(cell) for cell in cells) > len(cells) / 2 and words:
            return [" ".join(random.choice(words, _WORDS)) for _ in range(_ROWS)]
        return sorted(common, key=str) or ["unknown"]
    values = np.sort([cell for cell in cells if math.isfinite(float(cell))])
    count = min(_MEANS, len(values) // FEWEST_ROWS)
    means = [float(f"{part.mean():.6g}") for part in np.array_split(values, count)] if count else []
    return list(map(round, means)) if (values % 1 == 0).all() else means


def _noise(features: Features) -> Any:
    """The legacy generator, since NumPy promises that its numbers never change."""
    values = np.random.RandomState(0).random_sample((_ROWS, *features.shape))
    if features.form == "sparse":
        return sparse.csr_matrix((values < _WORDS / features.shape[0]).astype(features.dtypes[0]))
    return (values if features.dtypes[0].startswith("float") else 100 * values).astype(features.dtypes[0])
