"""Score a saved package on new rows, beside the model as it is, and test them for drift."""

from dataclasses import replace

from calibrant.core.encoded import Encoded
from calibrant.core.prediction import Prediction
from calibrant.core.results import Results
from calibrant.data import LabelMap
from calibrant.decisions.policy import missed_target_warnings
from calibrant.methods.registry import BASELINE
from calibrant.scoring.judge import Judge
from calibrant.scoring.verdict import base_rate_warnings, evaluation_verdict
from calibrant.storage.package import Package


def assess_package(
    results: Results, package: Package, encoded: Encoded, prediction: Prediction, coarse: LabelMap | None
) -> None:
    """Add the findings to `results`. With `coarse`, the targets are groups of the package's labels."""
    task, policy, selected = package.task, package.policy, package.method
    predictions = {BASELINE: package.baseline.predict(encoded), selected: prediction}
    passes = {BASELINE: 1, selected: package.predictor.passes}
    comparable = encoded if coarse is None else replace(encoded, targets=None)
    results |= {
        "methods": {name: {"status": "ok", "reason": None, "passes": passes[name]} for name in predictions},
        **policy.monitor(comparable, prediction),
    }
    if encoded.targets is not None:
        judge = Judge("test", task, encoded, predictions[BASELINE], coarse, results["seed"])
        cuts = {BASELINE: None, selected: policy.thresholds}
        for name, one in predictions.items():
            judge.record(results["methods"][name], one, cuts[name], cuts[name])
        results["splits"]["test"] |= judge.describe()
        results["reliability"] = {"test": {name: judge.reliability(one) for name, one in predictions.items()}}
        results["risk_coverage"] = {
            name: judge.risk_coverage(one, cuts[name]) for name, one in predictions.items()
        }
        results["mistakes"] = judge.mistakes(prediction, policy.thresholds, list(range(1, len(encoded) + 1)))
    results["verdict"] = evaluation_verdict(results)
    results["warnings"] = [*base_rate_warnings(results), *missed_target_warnings(results)]
