"""What the decision rules did on rows that they were not fitted on, as strict JSON."""

import math
from collections.abc import Mapping
from typing import NotRequired, TypedDict

from torch import Tensor

from calibrant import metrics
from calibrant.core.encoded import Encoded
from calibrant.core.errors import InputError
from calibrant.core.prediction import Prediction
from calibrant.core.task import Task
from calibrant.decisions.certify import percent
from calibrant.decisions.drift.two_sample import LEVEL, drift_test, watched
from calibrant.decisions.policy import Decisions, Policy, mean_confidence
from calibrant.decisions.sets.rule import Sets, rows_for

Scored = tuple[Encoded, Prediction]


class AbstentionOutcome(TypedDict):
    rows: int
    answered: float  # a share of the rows
    accuracy: float | None  # among those answered; None with no labels or no answers


class AbstentionResult(AbstentionOutcome):
    """The outcome on test, and the promise behind it."""

    target: float
    confidence: float
    certified: bool  # if not, every row abstains
    score: str  # confidence, entropy, mutual-information or learned
    holdout_rows: int  # duplicates and groups count once
    rows_needed: int | None  # None if certified, or if more rows would not help
    statement: str
    shifts: dict[str, AbstentionOutcome]


class SetsOutcome(TypedDict):
    rows: int
    coverage: float | None  # None with no labels
    mean_size: float | None  # labels in a set, or an interval's width; None if that is unbounded


class SetsResult(SetsOutcome):
    """The outcome on test, and the promise behind it."""

    target: float
    kind: str  # labels, false-negatives or intervals
    certified: bool  # if not, sets hold every label and intervals are unbounded
    holdout_rows: int
    rows_needed: int | None  # None if certified
    statement: str
    shifts: dict[str, SetsOutcome]


class DetectorOutcome(TypedDict):
    rows: int
    flagged: float  # a share of the rows


class DetectorResult(DetectorOutcome):
    """The outcome on test, and the promise behind it."""

    name: str
    reads: list[str]  # layer names, or "features", or "logits"
    false_alarm: float
    certified: bool  # if not, nothing is flagged
    val_rows: int
    rows_needed: int | None  # None if certified
    statement: str
    shifts: dict[str, DetectorOutcome]


class PolicyResults(TypedDict):
    abstention: NotRequired[AbstentionResult]
    sets: NotRequired[SetsResult]
    detector: NotRequired[DetectorResult]


class Detection(TypedDict):
    """Out-of-distribution rows are the positive class."""

    auroc: float
    aupr: float
    fpr95: float
    flagged: NotRequired[float]  # `default` only: the share of these rows beyond its threshold


class BestLayer(TypedDict):
    score: str
    layer: str
    auroc: float


class LayerResult(TypedDict):
    layers: list[str]  # lowest first
    auroc: dict[str, list[float]]  # for each base score (mahalanobis, cosine, irw), a value for each layer
    best: BestLayer  # in hindsight: chosen with the test rows, so not deployable
    default: float | None  # the saved detector's AUROC; None if it was left out
    gap: float | None  # best − default; negative when the default beats every single layer


class OodResults(TypedDict):
    ood: dict[str, dict[str, Detection]]  # by set, then by detector: a baseline, or "BASE-AGGREGATOR"
    ood_layers: dict[str, LayerResult]


class DriftResult(TypedDict):
    rows: int
    drifted: bool
    level: float  # the chance of a false alarm
    p_value: float  # corrected for the number of tests
    p_values: dict[
        str, float
    ]  # uncorrected, for each of ood_score and confidence (prediction, for regression)
    distances: dict[str, float]  # the largest gap between the two distribution functions, from 0 to 1
    flagged: float | None  # the share flagged `ood`; None with no detector
    expected_flagged: float | None
    mean_confidence: float | None  # the predictor's; None for regression
    expected_mean_confidence: float | None  # on val
    statement: str


def assess_policy(policy: Policy, task: Task, test: Scored, shifts: Mapping[str, Scored]) -> PolicyResults:
    """Each rule's promise, and its outcome on test and on every shift. Rows may have no targets."""
    on_test = policy.apply(*test)
    on_shifts = {name: policy.apply(*shift) for name, shift in shifts.items()}
    results: PolicyResults = {}
    if policy.abstention is not None:
        certificate = policy.abstention.certificate
        results["abstention"] = {
            "target": certificate.min_accuracy,
            **_answers(policy, task, test, on_test),
            "confidence": certificate.confidence,
            "certified": certificate.certified,
            "score": policy.abstention.score,
            "holdout_rows": certificate.rows,
            "rows_needed": certificate.rows_needed,
            "statement": certificate.statement,
            "shifts": {name: _answers(policy, task, shifts[name], on_shifts[name]) for name in shifts},
        }
    if (sets := policy.sets) is not None:
        results["sets"] = {
            "target": sets.coverage,
            **_coverage(sets, *test),
            "kind": sets.kind,
            "certified": sets.certified,
            "holdout_rows": sets.rows,
            "rows_needed": None if sets.certified else rows_for(sets.coverage),
            "statement": sets.statement,
            "shifts": {name: _coverage(sets, *shift) for name, shift in shifts.items()},
        }
    if (detector := policy.detector) is not None:
        results["detector"] = {
            "name": detector.name,
            "reads": list(detector.reads),
            "false_alarm": detector.false_alarm,
            **_flags(on_test),
            "certified": detector.certified,
            "val_rows": detector.rows,
            "rows_needed": detector.rows_needed,
            "statement": detector.statement,
            "shifts": {name: _flags(decisions) for name, decisions in on_shifts.items()},
        }
    return results


def assess_drift(policy: Policy, encoded: Encoded, prediction: Prediction) -> DriftResult:
    """Whether these rows differ from val: a Kolmogorov-Smirnov test of each quantity, with Bonferroni."""
    if not len(encoded):
        raise InputError("There are no rows to test for drift. Give a file with at least one row.")
    usual, values, flagged, expected = dict(policy.usual), watched(policy.task, encoded.logits), None, None
    likeness = dict.fromkeys(values, policy.likeness)
    if (detector := policy.detector) is not None:
        usual["ood_score"], values["ood_score"] = detector.usual, detector.score(encoded)
        likeness["ood_score"] = detector.likeness
        if detector.certified:
            flagged, expected = _share(detector.flags(values["ood_score"])), detector.false_alarm
    # The rows that a detector learned from score low, which is no drift.
    tests = {
        name: drift_test(usual[name], likeness[name], values[name], encoded, only_larger=name == "ood_score")
        for name in values
    }
    p_value = min(1.0, len(tests) * min(p for _, p in tests.values()))
    drifted = p_value <= LEVEL
    shown = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"
    if drifted:
        statement = (
            f"These rows differ from the validation rows ({shown}), so the guarantees may not hold on them."
        )
    else:
        statement = f"These rows show no drift from the validation rows ({shown})."
    if flagged is not None and expected is not None:
        statement += (
            f" {flagged:.1%} are flagged as out of distribution, against {percent(expected)} expected."
        )
    confidence = mean_confidence(policy.task, prediction, policy.thresholds)
    if confidence is not None:
        statement += f" Their mean confidence is {confidence:.1%}, against {policy.mean_confidence:.1%}."
    return {
        "rows": len(encoded),
        "drifted": drifted,
        "level": LEVEL,
        "p_value": p_value,
        "p_values": {name: p for name, (_, p) in tests.items()},
        "distances": {name: distance for name, (distance, _) in tests.items()},
        "flagged": flagged,
        "expected_flagged": expected,
        "mean_confidence": confidence,
        "expected_mean_confidence": policy.mean_confidence,
        "statement": statement,
    }


def _share(values: Tensor) -> float:
    return values.double().sum().item() / max(len(values), 1)


def _answers(policy: Policy, task: Task, scored: Scored, decisions: Decisions) -> AbstentionOutcome:
    assert decisions.abstain is not None
    (rows, prediction), answered, accuracy = scored, ~decisions.abstain, None
    if rows.targets is not None and answered.any():
        accuracy = _share(metrics.correct(task, prediction, rows.targets, policy.thresholds)[answered])
    return {"rows": len(rows), "answered": _share(answered), "accuracy": accuracy}


def _coverage(sets: Sets, rows: Encoded, prediction: Prediction) -> SetsOutcome:
    coverage = None if rows.targets is None else _share(sets.covered(prediction, rows.targets))
    size = _share(sets.sizes(prediction))
    return {"rows": len(rows), "coverage": coverage, "mean_size": size if math.isfinite(size) else None}


def _flags(decisions: Decisions) -> DetectorOutcome:
    assert decisions.ood is not None
    return {"rows": len(decisions.ood), "flagged": _share(decisions.ood)}
