"""What a rule is, what it is fitted on and what it is measured on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from calibrant.core.encoded import Encoded
from calibrant.core.prediction import Prediction
from calibrant.core.records import Record
from calibrant.core.results import Results
from calibrant.core.task import Task

if TYPE_CHECKING:
    from calibrant.decisions.policy import Policy

SURPRISE = 0.01  # a shortfall on test is beyond chance if it is rarer than this
Predicted = tuple[Encoded, Prediction]


@dataclass(frozen=True)
class Evidence:
    """Val's prediction is out of fold. `shared` keeps, for all of a run's methods, work that depends on none.

    `exits` is the rule of a method that exits early, which was certified as its exits were chosen.
    """

    task: Task
    train: Encoded | None
    val: Predicted
    holdout: Predicted | None = None
    seed: int = 0
    shared: dict[str, Any] = field(default_factory=dict)
    exits: "Rule | None" = None


@dataclass(frozen=True)
class Decided:
    """Rows, which may have no targets, with the columns that the rules have given them so far."""

    rows: Encoded
    prediction: Prediction
    columns: dict[str, Tensor]


@dataclass(frozen=True)
class Trial:
    """A policy's decisions on rows that it was not fitted on."""

    policy: "Policy"
    test: Decided
    shifts: Mapping[str, Decided] = field(default_factory=dict)
    ood: Mapping[str, Decided] = field(default_factory=dict)

    def outcomes(self, measure: Callable[[Decided], Results]) -> Results:
        """On test, and under `shifts` on each of those."""

        def counted(decided: Decided) -> Results:
            return {"rows": len(decided.rows), **measure(decided)}

        return counted(self.test) | {"shifts": {name: counted(one) for name, one in self.shifts.items()}}


class Rule(Record, ABC):
    """One fitted decision. What it measures is strict JSON, by top-level key of results.json."""

    goes_first: ClassVar[bool] = False
    """Other rules read its columns."""

    @staticmethod
    @abstractmethod
    def fit(settings: Any, evidence: Evidence, earlier: "Policy") -> "Rule | None":
        """None if it was not asked for, or has no meaning here. `earlier` holds the rules fitted before it."""

    def columns(self, task: Task, decided: Decided) -> dict[str, Tensor]:
        """By `predict`'s names. A row's values depend on that row alone."""
        return {}

    @property
    def layers(self) -> tuple[str, ...]:
        """The depths whose pooled states it reads."""
        return ()

    @property
    def warning(self) -> str | None:
        """What was asked for and could not be promised."""
        return None

    def check_exportable(self) -> None:
        """Raise an InputError if its columns have no ONNX graph."""

    def measure(self, trial: Trial) -> Results:
        """For both `compare` and `evaluate`: its promise, and its outcomes."""
        return {}

    def monitor(self, trial: Trial) -> Results:
        """For `evaluate` alone."""
        return {}

    @staticmethod
    def survey(evidence: Evidence, trial: Trial) -> Results:
        """For `compare` alone, even if the rule was left out: how its alternatives would do."""
        return {}

    @staticmethod
    def failed_promise(results: Results) -> str | None:
        """For the verdict: a target that could not be certified, or is clearly missed on test."""
        return None

    @staticmethod
    def missed_target_warning(results: Results) -> str | None:
        return None


def share(values: Tensor) -> float:
    """The mean, which is 0 for no rows."""
    return values.double().sum().item() / max(len(values), 1)
