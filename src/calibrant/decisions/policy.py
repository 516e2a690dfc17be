"""All the decision rules of one predictor."""

from dataclasses import dataclass, replace

from torch import Tensor

from calibrant import metrics
from calibrant.core.encoded import Encoded
from calibrant.core.errors import InputError
from calibrant.core.prediction import Prediction
from calibrant.core.records import Record
from calibrant.core.task import Task
from calibrant.decisions.abstention.rule import Abstention, Judged, Signals, fit_abstention
from calibrant.decisions.drift.two_sample import describe, watched
from calibrant.decisions.ood.rule import Detector
from calibrant.decisions.sets.rule import Intervals, Sets, fit_sets
from calibrant.decisions.targets import Targets
from calibrant.decisions.thresholds.rule import fit_thresholds


@dataclass(frozen=True)
class Decisions:
    """One entry for each row, or None where a rule was not asked for or has no meaning.

    `predicted` is that of `metrics.predicted`, or the mean for regression. `sets` is (rows, labels), with
    both labels of a binary task. `low` and `high` are (rows, width), and infinite if holdout was too small.
    """

    predicted: Tensor
    confidence: Tensor | None = None
    abstain: Tensor | None = None
    sets: Tensor | None = None
    low: Tensor | None = None
    high: Tensor | None = None
    ood_score: Tensor | None = None
    ood: Tensor | None = None


@dataclass(frozen=True)
class Policy(Record, tag="policy"):
    """`usual` and `likeness` describe to the drift test what it watches in val rows.

    `mean_confidence` is that of the val rows, and None for regression.
    """

    task: Task
    thresholds: Tensor | None
    detector: Detector | None
    abstention: Abstention | None
    sets: Sets | None
    usual: dict[str, Tensor]
    mean_confidence: float | None
    likeness: float = 0.0

    @property
    def layers(self) -> tuple[str, ...]:
        """The depths whose pooled states `apply` reads."""
        return () if self.detector is None else self.detector.layers

    @property
    def warnings(self) -> tuple[str, ...]:
        """What was asked for and could not be promised."""
        rules = (self.abstention and self.abstention.certificate, self.sets, self.detector)
        return tuple(rule.statement for rule in rules if rule and not rule.certified)

    def apply(self, encoded: Encoded, prediction: Prediction) -> Decisions:
        """A row's decisions depend on that row alone."""
        predicted, confidence = prediction.mean, None
        ood_score = ood = abstain = sets = low = high = None
        if self.detector is not None:
            ood_score = self.detector.score(encoded)
            ood = self.detector.flags(ood_score)
        if self.task.kind != "regression":
            predicted = metrics.predicted(self.task, prediction, self.thresholds)
            confidence = metrics.confidence(self.task, prediction, self.thresholds)
            if self.abstention is not None:
                abstain = self.abstention.abstains(Signals(prediction, confidence, ood))
        if isinstance(self.sets, Intervals):
            low, high = self.sets.bounds(prediction)
        elif self.sets is not None:
            sets = self.sets.members(prediction)
        return Decisions(predicted, confidence, abstain, sets, low, high, ood_score, ood)


def fit_policy(
    task: Task,
    targets: Targets,
    *,
    detector: Detector | None,
    val: Encoded,
    val_prediction: Prediction,
    holdout: Encoded | None,
    holdout_prediction: Prediction | None,
    seed: int,
) -> Policy:
    """Fix every choice on val's out-of-fold predictions, then calibrate the guarantees on holdout."""
    targets.check(task)
    thresholds = fit_thresholds(task, val_prediction, val.y, targets.thresholds, val.groups)
    ((name, values),) = watched(task, val.logits).items()
    usual, likeness = describe(values, val, seed)
    confidence = mean_confidence(task, val_prediction, thresholds)
    policy = Policy(task, thresholds, detector, None, None, {name: usual}, confidence, likeness)
    if not targets.needs_holdout:
        return policy
    if holdout is None or holdout_prediction is None:
        raise InputError("--min-accuracy and --set-coverage need labelled holdout rows. Give --holdout.")
    if targets.min_accuracy is not None:
        judged = _judged(policy, val, val_prediction), _judged(policy, holdout, holdout_prediction)
        policy = replace(
            policy, abstention=fit_abstention(*judged, targets.min_accuracy, targets.confidence, seed)
        )
    if targets.set_coverage is not None:
        sets = fit_sets(task, holdout_prediction, holdout.y, targets.set_coverage, holdout.groups, seed)
        policy = replace(policy, sets=sets)
    return policy


def mean_confidence(task: Task, prediction: Prediction, thresholds: Tensor | None) -> float | None:
    return (
        None if task.kind == "regression" else metrics.confidence(task, prediction, thresholds).mean().item()
    )


def _judged(policy: Policy, rows: Encoded, prediction: Prediction) -> Judged:
    decisions = policy.apply(rows, prediction)
    assert decisions.confidence is not None
    correct = metrics.correct(policy.task, prediction, rows.y, policy.thresholds)
    return Judged(Signals(prediction, decisions.confidence, decisions.ood), correct, rows.groups)
