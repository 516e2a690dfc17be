"""The student beside its teachers and their ensemble, on test."""

from calibrant.commands.distill.costs import Effort
from calibrant.core.results import Results
from calibrant.scoring.scoreboard import Scoreboard

STUDENT, ENSEMBLE = "student", "ensemble"
_POOR_SHARE = 0.95


def described(
    effort: Effort, temperature: float, source: str | None, fit_seconds: float | None = None
) -> Results:
    """What a calibrated model's entry holds beside its scores. Only a teacher has a `source`."""
    return {
        "source": source,
        "diagnostics": {"temperature": temperature},
        "fit_seconds": fit_seconds,
        "predict_seconds": effort.seconds,
        "passes": effort.passes,
    }


def assess(board: Scoreboard) -> Results:
    """`methods`, the student's share of the accuracy and of the cost, the verdict and any warnings."""
    methods = board.methods
    for name, entry in methods.items():
        entry["versus_ensemble"] = board.versus(name, ENSEMBLE)
    own, theirs = (methods[name]["metrics"]["test"]["accuracy"]["value"] for name in (STUDENT, ENSEMBLE))
    share = own / theirs if theirs else None
    fastest = min(entry["predict_seconds"] for entry in methods.values() if entry["source"] is not None)
    cost = methods[STUDENT]["predict_seconds"] / fastest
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
