"""Methods by splits: each one's metrics with their intervals, and its paired differences from another."""

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from calibrant.core.prediction import Prediction
from calibrant.core.results import Results
from calibrant.metrics import Scores
from calibrant.scoring.judge import Judge


class Scoreboard:
    """`judges` has one for each labelled split. `methods` holds the entries of the results."""

    def __init__(self, judges: Mapping[str, Judge], methods: dict[str, Results] | None = None) -> None:
        self.judges, self.methods = judges, methods or {}
        self._predictions: dict[str, Mapping[str, Prediction]] = {}
        self._scores: dict[str, dict[str, Scores]] = {}
        self._thresholds: dict[str, Tensor | None] = {}

    def add(
        self,
        name: str,
        predictions: Mapping[str, Prediction],
        thresholds: Tensor | None = None,
        tuned: Tensor | None = None,
    ) -> Results:
        """Score a method, and return its entry. The two kinds of threshold are those of `Judge.record`."""
        entry = self.methods.setdefault(name, {"status": "ok", "reason": None})
        self._predictions[name], self._thresholds[name] = predictions, thresholds
        self._scores[name] = {
            # Thresholds were set on val, so val cannot score them.
            split: judge.record(entry, predictions[split], *(thresholds, tuned) * (split != "val"))
            for split, judge in self.judges.items()
        }
        return entry

    def versus(self, name: str, other: str) -> Results:
        """On each split, one method minus another."""
        return {
            split: scores.minus(self._scores[other][split]) for split, scores in self._scores[name].items()
        }

    def reliability(self, names: Iterable[str]) -> Results:
        return {
            split: {name: judge.reliability(self._predictions[name][split]) for name in names}
            for split, judge in self.judges.items()
        }

    def figures(self, selected: str, shown: Sequence[str], numbers: Sequence[int]) -> Results:
        """The data of a report's figures. `numbers` gives each test row's place in its file."""
        test, on_test = self.judges["test"], {name: self._predictions[name]["test"] for name in shown}
        return {
            "reliability": self.reliability(shown),
            "risk_coverage": {
                name: test.risk_coverage(on_test[name], self._thresholds[name]) for name in shown
            },
            "mistakes": test.mistakes(on_test[selected], self._thresholds[selected], numbers),
        }
