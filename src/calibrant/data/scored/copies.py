"""Tell copies of one row from different rows that share their scores, as those of a forest do."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import scipy  # Its parts load on first use, and prediction uses none.

from calibrant.core.task import Task
from calibrant.data.cells import as_text
from calibrant.data.names import TEXT_WORDS, is_id_name, words

_LEVEL = 1e-3
_NEIGHBOURS = 5  # on each side
_MOST_COLUMNS = 30
_SATURATED = 0.9999


@dataclass(frozen=True)
class ScoredRows:
    """Logits, with the evidence on which rows they came from: any targets, and the file's `other` columns."""

    task: Task
    logits: np.ndarray
    targets: np.ndarray | None
    other: pd.DataFrame = field(default_factory=pd.DataFrame)

    @cached_property
    def ids(self) -> list[str]:
        """Equal for copies. They are equal across files too, unless different rows often share their scores."""
        rows = [row.tobytes() for row in self.logits]
        ties = _codes(rows)
        items = ties if ties.max() + 1 == len(ties) else _codes(self._items(ties))
        telling = ties.max() + 1 > 0.9 * (items.max() + 1)
        alone = np.bincount(ties[np.unique(items, return_index=True)[1]])[ties] == 1
        whole = hashlib.sha256(b"".join(rows)).hexdigest()
        return [
            hashlib.sha256(row).hexdigest() if telling and single else f"{whole} {item}"
            for row, single, item in zip(rows, alone.tolist(), items.tolist(), strict=True)
        ]

    def _items(self, ties: np.ndarray) -> np.ndarray:
        """A number for each distinct row. `ties` has one for each distinct set of scores."""
        finer = ties
        for name in sorted(self.other, key=lambda n: not (words(n) & TEXT_WORDS or is_id_name(n)))[
            :_MOST_COLUMNS
        ]:
            texts = list(map(as_text, self.other[name]))
            values = _codes(texts)
            count, both = values.max() + 1, _joint(values, ties)
            # A column stands for the input if equal values have equal scores. A counter says nothing.
            if both.max() + 1 > 1.01 * count or count < 10:
                continue
            is_text = words(name) & TEXT_WORDS and any(map(str.isalpha, texts[0]))
            if (is_text and not is_id_name(name)) or (is_id_name(name) and count < 0.9 * len(ties)):
                return both
            finer = _joint(finer, values) if count < len(ties) else finer
        items = self._by_labels(ties)
        if finer.max() > ties.max() and (better := self._by_labels(finer)).max() + 1 < len(ties):
            is_exact = better.max() <= 1.05 * finer.max()
            return better if is_exact and not self._nearly_all_agree(ties) else items
        return items

    def _nearly_all_agree(self, ties: np.ndarray) -> bool:
        return _joint(ties, self._labels).max() <= 1.01 * ties.max()

    def _by_labels(self, ties: np.ndarray) -> np.ndarray:
        """Copies always have one label, even an unlikely one, and other ties seldom do.

        Where a file has copies and also true ties, the rows of a tie count in lots, each of the usual number of copies.
        """
        cells, first = _joint(ties, self._labels), np.unique(ties, return_index=True)[1]
        sizes, cell_sizes = np.bincount(ties), np.bincount(cells)
        if self.task.kind == "regression" and self._labels.max() > 0.5 * cells.max():
            return cells
        top, confidence, wrong = self._answers
        order = np.lexsort((confidence[first], top[first]))
        agree = np.bincount(ties[np.unique(cells, return_index=True)[1]]) == 1
        saturated = (confidence[first] > _SATURATED) | (confidence[first] == confidence.max())

        def nearby(values: np.ndarray) -> np.ndarray:
            """The mean over the ties with the closest scores."""
            window = pd.Series(values[order], dtype=float).rolling(2 * _NEIGHBOURS + 1, 1, center=True)
            others = (window.sum().to_numpy() - values[order]) / np.maximum(window.count().to_numpy() - 1, 1)
            return others[order.argsort()]

        unlikely = wrong ^ (nearby(np.bincount(ties, wrong) / sizes) > 0.5)[ties]
        tested = (np.bincount(ties, unlikely) > 0) & (sizes > 1)
        by_chance = (1 / (2.0 ** sizes[tested].clip(max=60) - 1)).sum()
        agreeing = scipy.stats.poisson.sf((tested & agree).sum() - 1, by_chance) < _LEVEL and len(sizes) >= 8
        divisor = int(np.gcd.reduce(cell_sizes)) if len(cell_sizes) >= 12 else 1
        if agreeing or divisor > 1:
            few_true_ties = (tested & ~agree).sum() <= 0.1 * tested.sum() and self.targets is not None
            copied = agree & few_true_ties & (~saturated | agree.all() & (sizes <= 3 * sizes.mean()))
            lot = divisor if divisor > 1 else cell_sizes[cells[unlikely]].mean()
        elif agree.all() and self.targets is not None and self._are_exact(first[~saturated]):
            copied, lot = ~saturated, sizes[~saturated].mean()
        else:
            copied = agree & ~saturated & (sizes > 3) & (nearby(sizes == 1) > 0.75)
            lot = self._roughness(ties, first)
        lots = np.where(copied[ties], 1, np.maximum(np.round(cell_sizes[cells] / lot), 1))
        place = pd.Series(cells).groupby(cells).cumcount().to_numpy()
        return _joint(cells, (place * lots // cell_sizes[cells]).astype(np.int64))

    def _are_exact(self, rows: np.ndarray) -> bool:
        """Whether these distinct rows are many, and lie on no grid, as rounded scores and votes do."""
        steps = (np.diff(np.sort(values[rows])).round(9) for values in (self._answers[1], self.logits[:, -1]))
        return len(rows) >= 20 and all(len(np.unique(step)) > 0.9 * len(step) for step in steps)

    def _roughness(self, ties: np.ndarray, first: np.ndarray) -> float:
        """How many times more the share of positives jumps from one score to the next than sampling explains.

        That is the usual number of copies. It is 1 unless the jumps are large, and far beyond chance.
        """
        if self.task.kind != "binary" or self.targets is None or len(first) < 8:
            return 1.0
        order = np.argsort(self._odds[first, 0])
        sizes = np.bincount(ties)[order]
        angles = 2 * np.arcsin(
            np.sqrt(np.bincount(ties, self.targets[:, 0])[order] / sizes)
        )  # variance 1 / size
        jumps = np.abs(np.convolve(angles, [-0.5, 1, -0.5], "valid"))
        ratios = jumps**2 / np.convolve(1 / sizes, [0.25, 1, 0.25], "valid")
        is_rough = (
            min(ratios.mean(), np.median(ratios) / scipy.stats.chi2.median(1)) > 6 and np.median(jumps) > 0.1
        )
        return float(ratios.mean()) if is_rough else 1.0

    @cached_property
    def _odds(self) -> np.ndarray:
        logits = self.logits
        return logits[:, 1:] - logits[:, :1] if logits.shape[1] > self.task.width else logits

    @cached_property
    def _labels(self) -> np.ndarray:
        if self.targets is None:
            return np.zeros(len(self.logits), np.int64)
        return np.unique(self.targets, axis=0, return_inverse=True)[1].reshape(-1)

    @cached_property
    def _answers(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's top class, its confidence, and whether its label is another."""
        logits, kind = self.logits, self.task.kind
        if kind == "multiclass":
            top, confidence = logits.argmax(1), scipy.special.softmax(logits, 1).max(1)
            answers = top
        else:
            answers, confidence = self._odds > 0, scipy.special.expit(np.abs(self._odds)).prod(1)
            top = answers.argmax(1) + answers.any(1)
        if self.targets is None or kind == "regression":
            return top, confidence, np.zeros(len(top), bool)
        return top, confidence, (answers != self.targets).reshape(len(top), -1).any(1)


def _codes(values: np.ndarray | list[bytes] | list[str]) -> np.ndarray:
    return pd.factorize(values if isinstance(values, np.ndarray) else np.array(values, dtype=object))[0]


def _joint(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return _codes(first * (second.max() + 1) + second)
