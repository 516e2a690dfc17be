"""What the decision rules did on rows that they were not fitted on, as strict JSON."""

from typing import NotRequired, TypedDict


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
    p_values: dict[str, float]  # uncorrected, for each of ood_score and confidence (variance, for regression)
    distances: dict[str, float]  # the largest gap between the two distribution functions, from 0 to 1
    flagged: float | None  # the share flagged `ood`; None with no detector
    expected_flagged: float | None
    statement: str
