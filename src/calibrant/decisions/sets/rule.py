"""Conformal label sets and intervals, calibrated on holdout rows. Coverage holds on average over holdouts."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import scipy
import torch
from torch import Tensor

from calibrant.core.prediction import Prediction
from calibrant.core.privacy import just_above
from calibrant.core.results import Results
from calibrant.core.task import Task
from calibrant.decisions.certify import independent_rows, percent
from calibrant.decisions.conformal import as_typed, conformal_quantile, rows_for
from calibrant.decisions.rule import SURPRISE, Decided, Evidence, Rule, Trial, share
from calibrant.decisions.sets import Settings

if TYPE_CHECKING:
    from calibrant.decisions.policy import Policy


@dataclass(frozen=True)
class Conformal(Rule):
    """`cutoff` was set on `rows` independent rows. If they were too few it is None, and rules out nothing."""

    coverage: float
    cutoff: float | None
    rows: int

    kind: ClassVar[str]
    _promise: ClassVar[str]
    _fallback: ClassVar[str] = "every set holds every label"

    @staticmethod
    def fit(settings: Settings, evidence: Evidence, earlier: "Policy") -> "Conformal | None":
        if settings.set_coverage is None or evidence.holdout is None:
            return None
        rows, prediction = evidence.holdout
        return fit_sets(evidence.task, prediction, rows.y, settings.set_coverage, rows.groups, evidence.seed)

    @property
    def certified(self) -> bool:
        return self.cutoff is not None

    @abstractmethod
    def covered(self, prediction: Prediction, targets: Tensor) -> Tensor:
        """The share of each row's truth that is covered."""

    @abstractmethod
    def sizes(self, prediction: Prediction) -> Tensor:
        """Each row's number of labels, or the mean width of its intervals."""

    @property
    def statement(self) -> str:
        if self.certified:
            return (
                f"{self._promise.format(percent(self.coverage))} This was calibrated on {self.rows:,} "
                "holdout rows, and assumes that new rows come from the same distribution."
            )
        return (
            f"Coverage of {percent(self.coverage)} needs at least {rows_for(self.coverage):,} holdout rows, "
            f"but there are {self.rows:,}. Nothing is promised, and {self._fallback}."
        )

    @property
    def warning(self) -> str | None:
        return None if self.certified else self.statement

    def measure(self, trial: Trial) -> Results:
        def outcome(decided: Decided) -> Results:
            targets, size = decided.rows.targets, share(self.sizes(decided.prediction))
            coverage = None if targets is None else share(self.covered(decided.prediction, targets))
            return {"coverage": coverage, "mean_size": size if math.isfinite(size) else None}

        promise = {
            "target": self.coverage,
            "kind": self.kind,
            "certified": self.certified,
            "holdout_rows": self.rows,
            "rows_needed": None if self.certified else rows_for(self.coverage),
            "statement": self.statement,
        }
        return {"sets": promise | trial.outcomes(outcome)}

    @staticmethod
    def failed_promise(results: Results) -> str | None:
        if not (found := results.get("sets")):
            return None
        target = f"The target of {percent(found['target'])} coverage"
        if not found["certified"]:
            kind = Intervals if found["kind"] == Intervals.kind else Conformal
            return f"{target} could not be certified, so {kind._fallback}."
        if found["coverage"] is not None and _falls_short(found):
            return f"{target} is missed on test, where it is {found['coverage']:.1%}."
        return None


RULE = Conformal


def _falls_short(found: Results) -> bool:
    """Coverage is promised on average over holdouts, so their noise counts beside that of the test rows."""
    rows, held, target = found["rows"], found["holdout_rows"] + 1, found["target"]
    covered = round(rows * found["coverage"])
    return scipy.stats.betabinom.cdf(covered, rows, held * target, held * (1 - target)) < SURPRISE


class _OfLabels(Conformal):
    @abstractmethod
    def members(self, prediction: Prediction) -> Tensor:
        """(rows, labels), with both labels of a binary task."""

    def sizes(self, prediction: Prediction) -> Tensor:
        return self.members(prediction).sum(1).double()

    def columns(self, task: Task, decided: Decided) -> dict[str, Tensor]:
        return {"set": self.members(decided.prediction)}


@dataclass(frozen=True)
class LabelSets(_OfLabels, tag="label-sets"):
    """Split conformal sets: the labels whose probability is at least the cutoff. A set may be empty.

    With `options`, a label of probability 0 is an option that the row lacks, and is in no set.
    """

    options: bool = False

    kind: ClassVar[str] = "labels"
    _promise: ClassVar[str] = "On average, at least {} of the sets hold the true label."

    def members(self, prediction: Prediction) -> Tensor:
        probs = _label_probs(prediction)
        return probs > 0 if self.options and not self.cutoff else probs >= (self.cutoff or 0.0)

    def covered(self, prediction: Prediction, targets: Tensor) -> Tensor:
        return _at_truth(self.members(prediction), targets).double()


@dataclass(frozen=True)
class RecallSets(_OfLabels, tag="recall-sets"):
    """Multi-label sets that bound the expected share of a row's true labels that is left out."""

    kind: ClassVar[str] = "false-negatives"
    _promise: ClassVar[str] = "On average, a set holds at least {} of its row's true labels."

    def members(self, prediction: Prediction) -> Tensor:
        return prediction.mean >= (self.cutoff or 0.0)

    def covered(self, prediction: Prediction, targets: Tensor) -> Tensor:
        return 1 - (_label_weights(targets) * ~self.members(prediction)).sum(1)


@dataclass(frozen=True)
class Intervals(Conformal, tag="intervals"):
    """μ ± cutoff·σ. With several outputs, a row is covered only if all of them are."""

    kind: ClassVar[str] = "intervals"
    _promise: ClassVar[str] = "On average, the intervals hold the truth for at least {} of the rows."
    _fallback: ClassVar[str] = "every interval is unbounded"

    def bounds(self, prediction: Prediction) -> tuple[Tensor, Tensor]:
        reach = _deviation(prediction) * (math.inf if self.cutoff is None else self.cutoff)
        return prediction.mean - reach, prediction.mean + reach

    def columns(self, task: Task, decided: Decided) -> dict[str, Tensor]:
        return dict(zip(("low", "high"), self.bounds(decided.prediction), strict=True))

    def covered(self, prediction: Prediction, targets: Tensor) -> Tensor:
        low, high = self.bounds(prediction)
        return ((low <= targets) & (targets <= high)).all(1).double()

    def sizes(self, prediction: Prediction) -> Tensor:
        low, high = self.bounds(prediction)
        return (high - low).mean(1)


def fit_sets(
    task: Task,
    prediction: Prediction,
    targets: Tensor,
    coverage: float,
    groups: Tensor | None = None,
    seed: int = 0,
) -> Conformal:
    """Calibrate on rows that played no part in the predictor's fit. Rows of a group may be dependent.

    The cutoff is the safer of two: that of one row from each group, and that of all rows, in which a common
    input weighs as much as it occurs.
    """
    kept = independent_rows(len(prediction), groups, seed)
    distinct = _cutoff(task, prediction.take(kept), targets[kept], coverage)
    every = _cutoff(task, prediction, targets, coverage)
    safer = max if task.kind == "regression" else min
    cutoff = None if distinct is None or every is None else safer(distinct, every)
    if task.kind == "regression":
        return Intervals(coverage, cutoff, len(kept))
    if task.kind == "multilabel":
        return RecallSets(coverage, cutoff, len(kept))
    return LabelSets(coverage, cutoff, len(kept), task.options)


def _cutoff(task: Task, prediction: Prediction, targets: Tensor, coverage: float) -> float | None:
    if task.kind == "regression":
        residuals = ((targets - prediction.mean).abs() / _deviation(prediction)).amax(1)
        return conformal_quantile(residuals, coverage)
    if task.kind == "multilabel":
        return _recall_cutoff(prediction.mean, targets, coverage)
    quantile = conformal_quantile(-_at_truth(_label_probs(prediction), targets), coverage)
    return None if quantile is None else max(-quantile, 0.0)


def _recall_cutoff(probs: Tensor, targets: Tensor, coverage: float) -> float | None:
    """Conformal risk control: the largest λ with (Σᵢ Lᵢ(λ) + 1) / (n + 1) ≤ 1 − coverage.

    Lᵢ(λ) is the share of row i's true labels with probability below λ, and 0 if it has none.
    """
    budget = (len(probs) + 1) * (1 - as_typed(coverage)) - 1
    if budget < 0:
        return None
    true = targets > 0.5
    ranked, order = probs[true].sort()
    lost = _label_weights(targets)[true][order].cumsum(0)
    affordable = int((lost <= float(budget) + 1e-9).sum())
    return max(-just_above(-ranked[affordable].item(), -ranked), 0.0) if affordable < len(ranked) else 1.0


def _label_weights(targets: Tensor) -> Tensor:
    true = (targets > 0.5).double()
    return true / true.sum(1, keepdim=True).clamp_min(1)


def _label_probs(prediction: Prediction) -> Tensor:
    probs = prediction.mean
    return torch.cat([1 - probs, probs], 1) if probs.shape[1] == 1 else probs


def _at_truth(values: Tensor, targets: Tensor) -> Tensor:
    return values.gather(1, targets.long().reshape(-1, 1))[:, 0]


def _deviation(prediction: Prediction) -> Tensor:
    assert prediction.variance is not None
    return prediction.variance.sqrt()
