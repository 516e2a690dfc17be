"""What the user asks of the decisions."""

from dataclasses import dataclass
from numbers import Real

from calibrant.core.errors import InputError, unknown_name
from calibrant.core.task import Task
from calibrant.decisions.ood.aggregators import BASE_SCORES, REPORT_ONLY_AGGREGATORS, SAVABLE_AGGREGATORS
from calibrant.decisions.thresholds.rule import RULES

DETECTORS = (
    *("default", "none", "max-softmax", "energy", "last-layer", "nearest-row"),
    *(f"{base}-{aggregator}" for base in BASE_SCORES for aggregator in SAVABLE_AGGREGATORS),
)
_REPORT_ONLY = (
    "mutual-information",
    *(f"{base}-{aggregator}" for base in BASE_SCORES for aggregator in REPORT_ONLY_AGGREGATORS),
)
_EXAMPLES = {"min_accuracy": 0.95, "set_coverage": 0.9, "confidence": 0.9, "false_alarm": 0.05}
_MARGIN = 1e-9  # any nearer to 0 or 1 would need a billion rows


@dataclass(frozen=True, kw_only=True)
class Targets:
    min_accuracy: float | None = None
    set_coverage: float | None = None
    confidence: float = 0.9
    false_alarm: float = 0.05
    thresholds: str = "auto"
    detector: str = "default"

    def __post_init__(self) -> None:
        for name, example in _EXAMPLES.items():
            value = getattr(self, name)
            if value is None and name in ("min_accuracy", "set_coverage"):
                continue
            if not isinstance(value, Real) or not _MARGIN <= float(value) <= 1 - _MARGIN:
                raise InputError(
                    f"--{name.replace('_', '-')} is {value!r}, but must be a number strictly between "
                    f"0 and 1, such as {example}."
                )
            object.__setattr__(self, name, float(value))  # NumPy's scalars are not JSON
        if self.thresholds not in RULES:
            raise unknown_name("threshold rule", self.thresholds, RULES)
        if self.detector in _REPORT_ONLY:
            raise InputError(
                f"The detector {self.detector!r} is reported with --ood, but cannot be saved in a predictor. "
                f"Choose from: {', '.join(DETECTORS)}."
            )
        if self.detector not in DETECTORS:
            raise unknown_name("detector", self.detector, DETECTORS)

    @property
    def needs_holdout(self) -> bool:
        return self.min_accuracy is not None or self.set_coverage is not None

    def check(self, task: Task) -> None:
        """Refuse what has no meaning for this task."""
        if self.thresholds not in ("auto", "f1") and task.kind != "multilabel":
            raise InputError(
                f"--thresholds is for multi-label tasks, but this one is {task.kind}. Leave it out."
            )
        if task.kind != "regression":
            return
        if self.min_accuracy is not None:
            raise InputError(
                "--min-accuracy has no meaning for regression. Use --set-coverage for intervals."
            )
        if self.detector in ("max-softmax", "energy"):
            raise InputError(f"The detector {self.detector!r} has no meaning for regression. Use 'default'.")
