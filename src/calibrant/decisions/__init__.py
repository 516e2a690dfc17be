"""From probabilities to decisions: label thresholds, abstention, conformal sets, unusual inputs and drift."""

from calibrant.decisions.assess import assess_drift, assess_policy
from calibrant.decisions.ood.rule import Detector, fit_detector
from calibrant.decisions.ood.survey import assess_ood
from calibrant.decisions.policy import Decisions, Policy, fit_policy
from calibrant.decisions.targets import Targets
from calibrant.decisions.thresholds.rule import fit_thresholds

__all__ = [
    "Decisions",
    "Detector",
    "Policy",
    "Targets",
    "assess_drift",
    "assess_ood",
    "assess_policy",
    "fit_detector",
    "fit_policy",
    "fit_thresholds",
]
