"""All the decision rules of one predictor."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import Tensor

from calibrant import metrics
from calibrant.core.encoded import Encoded
from calibrant.core.errors import InputError
from calibrant.core.prediction import Prediction
from calibrant.core.records import Record
from calibrant.core.results import Results
from calibrant.core.task import Task
from calibrant.decisions import modules
from calibrant.decisions.rule import Decided, Evidence, Predicted, Rule, Trial
from calibrant.decisions.targets import SETTINGS, Targets
from calibrant.decisions.thresholds.rule import Thresholds

KINDS: list[type[Rule]] = [module.RULE for module in modules("rule")]
R = TypeVar("R", bound=Rule)


@dataclass(frozen=True)
class Policy(Record, tag="policy"):
    task: Task
    rules: tuple[Rule, ...] = ()

    def find(self, kind: type[R]) -> R | None:
        return next((rule for rule in self.rules if isinstance(rule, kind)), None)

    @property
    def thresholds(self) -> Tensor | None:
        rule = self.find(Thresholds)
        return None if rule is None else rule.values

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(layer for rule in self.rules for layer in rule.layers))

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(rule.warning for rule in self.rules if rule.warning)

    def check_exportable(self) -> None:
        for rule in self.rules:
            rule.check_exportable()

    def apply(self, encoded: Encoded, prediction: Prediction) -> dict[str, Tensor]:
        """`prediction`, a classifier's `confidence`, and then each rule's columns."""
        plain = {"prediction": prediction.mean}
        if self.task.kind != "regression":
            plain["prediction"] = metrics.predicted(self.task, prediction)
            plain["confidence"] = metrics.confidence(self.task, prediction)
        decided, added = Decided(encoded, prediction, dict(plain)), {}
        for place, rule in sorted(enumerate(self.rules), key=lambda entry: not entry[1].goes_first):
            added[place] = rule.columns(self.task, decided)
            decided.columns.update(added[place])
        return _merged([plain, *(added[place] for place in sorted(added))]) | decided.columns

    def decide(self, encoded: Encoded, prediction: Prediction) -> Decided:
        return Decided(encoded, prediction, self.apply(encoded, prediction))

    def measure(
        self,
        evidence: Evidence,
        test: Predicted,
        shifts: Mapping[str, Predicted],
        ood: Mapping[str, Predicted],
    ) -> Results:
        """The rules' keys in the results of `compare`."""
        named = ({name: self.decide(*rows) for name, rows in splits.items()} for splits in (shifts, ood))
        trial = Trial(self, self.decide(*test), *named)
        measured = _merged(rule.measure(trial) for rule in self.rules)
        return measured | _merged(kind.survey(evidence, trial) for kind in KINDS)

    def monitor(self, encoded: Encoded, prediction: Prediction) -> Results:
        """The rules' keys in the results of `evaluate`."""
        trial = Trial(self, self.decide(encoded, prediction))
        return _merged(rule.monitor(trial) | rule.measure(trial) for rule in self.rules)


def fit_policy(targets: Targets, evidence: Evidence) -> Policy:
    """Fix every choice on val, and calibrate the guarantees on holdout, which no other rule is shown."""
    targets.check(evidence.task)
    targets = targets.but(early_exit=None)  # Its certificate comes with the evidence.
    policy, fitted = Policy(evidence.task), {}
    for kind, settings in sorted(zip(KINDS, SETTINGS, strict=True), key=lambda pair: not pair[0].goes_first):
        if (flag := settings.guarantee(targets)) and evidence.holdout is None:
            raise InputError(f"{flag} needs labelled holdout rows. Give --holdout.")
        fitted[kind] = kind.fit(targets, evidence if flag else replace(evidence, holdout=None), policy)
        policy = Policy(evidence.task, tuple(filter(None, map(fitted.get, KINDS))))
    return policy


def failed_promises(results: Results) -> list[str]:
    return [text for kind in KINDS if (text := kind.failed_promise(results))]


def missed_target_warnings(results: Results) -> list[str]:
    return [text for kind in KINDS if (text := kind.missed_target_warning(results))]


def _merged(parts: Iterable[Results]) -> Results:
    return {key: value for part in parts for key, value in part.items()}
