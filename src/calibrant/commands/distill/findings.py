"""The student beside its teachers and their ensemble, on test."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from calibrant.core.encoded import Encoded
from calibrant.core.prediction import Prediction
from calibrant.core.results import Results
from calibrant.core.task import Task
from calibrant.scoring.judge import Judge
from calibrant.scoring.scoreboard import Scoreboard

STUDENT, ENSEMBLE = "student", "ensemble"
_POOR_SHARE = 0.95


@dataclass(frozen=True)
class Entrant:
    """A calibrated model's predictions on test, and what they cost. Only a teacher has a `source`."""

    prediction: Prediction
    seconds: float
    passes: int
    temperature: float
    source: str | None = None
    fit_seconds: float | None = None
    thresholds: Tensor | None = None


def assess(task: Task, entrants: Mapping[str, Entrant], test: Encoded, seed: int) -> Results:
    """`methods`, the student's share of the accuracy and of the cost, the verdict and any warnings."""
    judge = Judge("test", task, test, None, None, seed, extra=["recall_at_90_precision"])
    board = Scoreboard({"test": judge})
    for name, entrant in entrants.items():
        entry = board.add(name, {"test": entrant.prediction}, entrant.thresholds)
        entry |= {
            "source": entrant.source,
            "diagnostics": {"temperature": entrant.temperature},
            "fit_seconds": entrant.fit_seconds,
            "predict_seconds": entrant.seconds,
            "passes": entrant.passes,
        }
    methods = {
        name: entry | {"versus_ensemble": board.versus(name, ENSEMBLE)}
        for name, entry in board.methods.items()
    }

    own, theirs = (methods[name]["metrics"]["test"]["accuracy"]["value"] for name in (STUDENT, ENSEMBLE))
    share = own / theirs if theirs else None
    cost = entrants[STUDENT].seconds / min(e.seconds for e in entrants.values() if e.source is not None)
    kept = "" if share is None else f", so it keeps {share:.1%} of it"
    verdict = (
        f"On test the student's accuracy is {own:.1%} and the ensemble's is {theirs:.1%}{kept}. "
        f"It takes {cost:.0%} of the time of the fastest teacher."
    )
    warnings = []
    if share is not None and share < _POOR_SHARE:
        warnings.append(
            "The student is well short of the ensemble. Try more unlabelled rows, more --epochs, a higher "
            "--learning-rate or a larger student."
        )
    return {
        "methods": methods,
        "relative_accuracy": share,
        "relative_cost": cost,
        "verdict": verdict,
        "warnings": warnings,
    }
