"""A Kolmogorov-Smirnov test of each watched quantity, with Bonferroni's correction."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from calibrant import metrics
from calibrant.core.encoded import Encoded
from calibrant.core.errors import InputError
from calibrant.core.results import Results
from calibrant.core.task import Task
from calibrant.decisions.certify import percent
from calibrant.decisions.drift import Settings
from calibrant.decisions.drift.two_sample import describe, drift_test
from calibrant.decisions.ood.rule import Detector
from calibrant.decisions.ood.scores import MaxSoftmax
from calibrant.decisions.rule import Evidence, Rule, Trial, share

if TYPE_CHECKING:
    from calibrant.decisions.policy import Policy

LEVEL = 0.05


def watched(task: Task, rows: Encoded) -> tuple[str, Tensor]:
    """What is tested beside the detector's score: the model's own confidence, or its output for regression.

    A fitted method's confidence would not do. On val it comes from other fits, one for each fold, and their
    small differences would look like drift. With no logits, it is the centred features' length.
    """
    logits = rows.logits
    if not logits.shape[1]:
        assert rows.features is not None
        return "distance", rows.features.norm(dim=1)
    if task.kind == "regression":
        return "prediction", logits.double().mean(1)
    return "confidence", -MaxSoftmax(coupled=task.kind == "multiclass").score(
        logits, logits.argmax(1)
    ).double()


@dataclass(frozen=True)
class Drift(Rule, tag="drift"):
    """`usual` and `likeness` describe what is watched in val rows. `mean_confidence` is theirs, if it is known."""

    usual: dict[str, Tensor]
    likeness: float = 0.0
    mean_confidence: float | None = None

    @staticmethod
    def of(task: Task, rows: Encoded, seed: int, mean_confidence: float | None = None) -> "Drift":
        name, values = watched(task, rows)
        usual, likeness = describe(values, rows, seed)
        return Drift({name: usual}, likeness, mean_confidence)

    @staticmethod
    def fit(settings: Settings, evidence: Evidence, earlier: "Policy") -> "Drift":
        (val, prediction), task = evidence.val, evidence.task
        if not val.logits.shape[1]:  # No model was trained on train, so it is as usual as val, and larger.
            return Drift.of(task, val if evidence.train is None else evidence.train, evidence.seed)
        if task.kind == "regression":
            return Drift.of(task, val, evidence.seed)
        return Drift.of(
            task, val, evidence.seed, metrics.confidence(task, prediction, earlier.thresholds).mean().item()
        )

    def monitor(self, trial: Trial) -> Results:
        rows, columns = trial.test.rows, trial.test.columns
        if not len(rows):
            raise InputError("There are no rows to test for drift. Give a file with at least one row.")
        name, values = watched(trial.policy.task, rows)
        tests = {name: drift_test(self.usual[name], self.likeness, values, rows, only_larger=False)}
        flagged = expected = confidence = None
        if detector := trial.policy.find(Detector):
            # The rows that a detector learned from score low, which is no drift.
            tests["ood_score"] = drift_test(
                detector.usual, detector.likeness, columns["ood_score"], rows, only_larger=True
            )
        p_value = min(1.0, len(tests) * min(p for _, p in tests.values()))
        shown = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"
        others = "those that the predictor was fitted on" if name == "distance" else "the validation rows"
        statement = f"These rows show no drift from {others} ({shown})."
        if drifted := p_value <= LEVEL:
            void = "" if name == "distance" else ", so the guarantees may not hold on them"
            statement = f"These rows differ from {others} ({shown}){void}."
        if detector and detector.certified:
            flagged, expected = share(columns["ood"]), detector.false_alarm
            statement += (
                f" {flagged:.1%} are flagged as out of distribution, against {percent(expected)} expected."
            )
        if self.mean_confidence is not None:
            confidence = columns["confidence"].mean().item()
            statement += f" Their mean confidence is {confidence:.1%}, against {self.mean_confidence:.1%}."
        found = {
            "rows": len(rows),
            "drifted": drifted,
            "level": LEVEL,
            "p_value": p_value,
            "p_values": {name: p for name, (_, p) in tests.items()},
            "distances": {name: distance for name, (distance, _) in tests.items()},
            "flagged": flagged,
            "expected_flagged": expected,
            "mean_confidence": confidence,
            "expected_mean_confidence": self.mean_confidence,
            "statement": statement,
        }
        return {"drift": found}


RULE = Drift
