"""The methods of a results dict, in order, and the metrics that each kind of table shows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from calibrant.report.formats import Results, number, percent


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    style: Callable[[float | None], str] = number


_METRICS = (
    Metric("nll", "NLL"),
    Metric("accuracy", "Accuracy", percent),
    Metric("ece", "ECE"),
    Metric("rmse", "RMSE"),
    Metric("coverage_90", "In 90% interval", percent),
    Metric("crps", "CRPS"),
    Metric("brier", "Brier"),
    Metric("aurc", "AURC"),
    Metric("error_auroc", "Error AUROC"),
    Metric("ece_equal_mass", "ECE, equal mass"),
    Metric("ece_per_class", "ECE, per class"),
    Metric("micro_f1", "Micro F1"),
    Metric("macro_f1", "Macro F1"),
    Metric("accuracy_tuned", "Accuracy, tuned", percent),
    Metric("micro_f1_tuned", "Micro F1, tuned"),
    Metric("macro_f1_tuned", "Macro F1, tuned"),
    Metric("coverage_50", "In 50% interval", percent),
    Metric("coverage_95", "In 95% interval", percent),
)


class Ranking:
    """Reads `results["methods"]`. Whatever was not measured is None."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.methods: Results = results.get("methods", {})
        self.fitted = {name: method for name, method in self.methods.items() if method["status"] == "ok"}
        self.selected: str = results.get("selected") or next((n for n in self.fitted if n != "map"), "map")

    @cached_property
    def splits(self) -> list[str]:
        """The splits that have metrics."""
        return list(dict.fromkeys(split for m in self.fitted.values() for split in m.get("metrics") or {}))

    @property
    def split(self) -> str:
        """The split to report: test, if it was scored."""
        return "test" if "test" in self.splits or not self.splits else self.splits[0]

    @property
    def shifts(self) -> list[str]:
        return [split for split in self.splits if self.about(split).get("role") == "shift"]

    @property
    def pair(self) -> list[str]:
        """Before and after: `map`, then the selected method if that is another."""
        return [name for name in dict.fromkeys(("map", self.selected)) if name in self.fitted]

    @property
    def has_differences(self) -> bool:
        """Whether any method was scored beside `map`."""
        return any(self.difference(name, "nll") for name in self.fitted)

    @property
    def thresholds(self) -> str | None:
        """What a multi-label predictor's thresholds cost and buy, or what tuned ones would."""
        saved, keys = self.results.get("thresholds"), ("accuracy", "macro_f1")
        exact, f1 = (self.value(self.selected, key) for key in keys)
        if saved and (untuned := saved.get("untuned")):
            other = [untuned[key]["value"] for key in keys]
            words = "Each label has its own threshold", "at 0.5 they would be"
        else:
            other = [self.value(self.selected, f"{key}_tuned") for key in keys]
            words = "Every label's threshold is 0.5", "with --thresholds f1 they would be"
        if other[0] is None or "selection" not in self.results:
            return None
        return (
            f"{words[0]}. On {self.split}, exact match is {percent(exact)} and macro F1 {number(f1)}; "
            f"{words[1]} {percent(other[0])} and {number(other[1])}."
        )

    def about(self, split: str) -> Results:
        return self.results.get("splits", {}).get(split, {})

    def estimate(self, name: str, key: str, split: str | None = None) -> Results | None:
        return self._of_split(name, "metrics", split, {}).get(key)

    def difference(self, name: str, key: str, split: str | None = None) -> Results | None:
        """The method minus `map`."""
        return None if name == "map" else self._of_split(name, "versus_map", split, {}).get(key)

    def value(self, name: str, key: str, split: str | None = None) -> float | None:
        return (self.estimate(name, key, split) or {}).get("value")

    def changed(self, name: str, split: str | None = None) -> int | None:
        return self._of_split(name, "changed", split, None)

    def names(self, split: str | None = None) -> list[str]:
        """The methods scored on a split, lowest NLL first."""
        nlls = {name: self.value(name, "nll", split) for name in self.fitted}
        return sorted(
            (name for name, nll in nlls.items() if nll is not None), key=lambda name: nlls[name] or 0
        )

    def metrics(self, split: str | None = None) -> list[Metric]:
        """What was measured on a split: NLL, a measure of accuracy, one of calibration, then the rest."""
        return [m for m in _METRICS if any(self.estimate(name, m.key, split) for name in self.fitted)]

    def unfitted(self, status: str) -> dict[str, list[str]]:
        """The names of the skipped or failed methods, for each reason."""
        reasons: dict[str, list[str]] = {}
        for name, method in self.methods.items():
            if method["status"] == status:
                reasons.setdefault(method.get("reason") or "No reason was given.", []).append(name)
        return reasons

    def diagnosed(self, key: str) -> dict[str, Results]:
        """The diagnostics of each method that reports `key`."""
        found = {name: method.get("diagnostics") or {} for name, method in self.fitted.items()}
        return {name: diagnostics for name, diagnostics in found.items() if diagnostics.get(key) is not None}

    def _of_split(self, name: str, part: str, split: str | None, default: Any) -> Any:
        return (self.fitted.get(name, {}).get(part) or {}).get(split or self.split, default)


def table(results: Results) -> pd.DataFrame:
    """A row for each method, ranked by NLL on test. Those not scored come last."""
    ranking = Ranking(results)
    metrics, rows = ranking.metrics(), {}
    for name in dict.fromkeys([*ranking.names(), *ranking.methods]):
        method = ranking.methods[name]
        row: dict[str, Any] = {"selected": name == ranking.selected}
        for column, estimate in (
            ("nll", ranking.estimate(name, "nll")),
            ("nll_versus_map", ranking.difference(name, "nll")),
        ):
            for suffix, end in (("", "value"), ("_low", "low"), ("_high", "high")):
                row[column + suffix] = (estimate or {}).get(end)
        rows[name] = {
            **row,
            **{metric.key: ranking.value(name, metric.key) for metric in metrics},
            "changed": ranking.changed(name),
            **{
                key: method.get(key)
                for key in ("fit_seconds", "predict_seconds", "passes", "status", "reason")
            },
        }
    frame = pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")
    words = ("selected", "status", "reason")
    return frame.astype(
        {c: "Int64" if c in ("changed", "passes") else float for c in frame if c not in words}
    )
