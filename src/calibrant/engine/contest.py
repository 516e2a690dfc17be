"""The fitted methods of one run, and each one as a predictor with its decision rules."""

import logging
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from torch import Tensor

from calibrant.core.encoded import Progress
from calibrant.core.errors import NotApplicable, unknown_name
from calibrant.core.prediction import Prediction
from calibrant.decisions.policy import fit_policy
from calibrant.decisions.rule import Evidence
from calibrant.decisions.targets import Targets
from calibrant.decisions.thresholds.rule import fit_thresholds
from calibrant.engine.choices import Choice, choice_of
from calibrant.engine.request import Request
from calibrant.engine.setup import Setup, check, encode
from calibrant.methods.crossfit import CrossFit
from calibrant.methods.registry import BASELINE
from calibrant.serving.predictor import Predictor
from calibrant.storage.package import Package

log = logging.getLogger("calibrant")


@dataclass
class Contest:
    """Predictions and predictors are made when first asked for. `saved_as` names a predictor other than its key."""

    setup: Setup
    fitted: dict[str, CrossFit] = field(default_factory=dict)
    saved_as: dict[str, str] = field(default_factory=dict)
    _predictions: dict[tuple[str, str], Prediction] = field(default_factory=dict)
    _predictors: dict[str, Predictor] = field(default_factory=dict)
    _rules_work: dict[str, Any] = field(default_factory=dict)

    def prediction(self, name: str, split: str) -> Prediction:
        """On val, it is out of fold."""
        if name not in self.fitted:
            raise unknown_name("fitted method", name, self.fitted)
        if split not in self.setup.parts:
            raise unknown_name("split", split, self.setup.parts)
        if split == "val":
            return self.fitted[name].out_of_fold
        if (name, split) not in self._predictions:
            fitted = self.fitted[name].fit.predictor
            self._predictions[name, split] = fitted.predict(
                self.setup.parts[split], self.setup.problem.runner
            )
        return self._predictions[name, split]

    def evidence(self, name: str) -> Evidence:
        problem, parts = self.setup.problem, self.setup.parts
        val, holdout = (
            (parts[split], self.prediction(name, split)) if split in parts else None
            for split in ("val", "holdout")
        )
        assert val is not None
        return Evidence(self.setup.source.task, problem.train, val, holdout, problem.seed, self._rules_work)

    def predictor(self, name: str) -> Predictor:
        if name not in self._predictors:
            fitted, baseline = (
                self.fitted[name].fit.predictor,
                choice_of(BASELINE).method.fit(self.setup.problem),
            )
            policy = fit_policy(self._targets(name), self.evidence(name))
            package = Package(
                self.setup.source.for_method(fitted), self.saved_as.get(name, name), fitted, baseline, policy
            )
            self._predictors[name] = Predictor(package)
        return self._predictors[name]

    def thresholds(self, name: str, rule: str | None = None) -> Tensor | None:
        """Those that the method's predictor saves, or those of another rule."""
        val, rule = self.setup.problem.val, rule or self._targets(name).thresholds
        return fit_thresholds(self.setup.source.task, self.fitted[name].out_of_fold, val.y, rule, val.groups)

    def _targets(self, name: str) -> Targets:
        """`map` is the model as it is, so it gets thresholds only if the user names a rule."""
        targets = self.setup.checked.request.targets
        as_it_is = (
            name == BASELINE and targets.thresholds == "auto" and self.setup.source.task.kind == "multilabel"
        )
        return targets.but(thresholds="none") if as_it_is else targets

    def frame(self, name: str, split: str) -> pd.DataFrame:
        """Indexed by each row's position in the data that it came from."""
        prediction = self.prediction(name, split)
        frame = self.predictor(name).frame(self.setup.parts[split], prediction)
        return frame.set_axis(self.setup.places(split))

    def named(self, *roles: str) -> list[str]:
        parts = self.setup.checked.partition.parts
        return [name for role in roles for name, part in parts.items() if part.role == role]


def fit_one(request: Request, choice: Choice, progress: Progress) -> Predictor:
    checked, name = check(request.for_methods([choice]), needs_test=False), choice.entry.name
    if obstacle := checked.obstacle(choice):
        raise NotApplicable(f"{name} does not apply here. {obstacle}")
    setup = encode(checked, progress)
    fitted = choice.fit(setup.problem)
    predictor = Contest(setup, {name: fitted}).predictor(name)
    for warning in (*setup.warnings, *fitted.fit.warnings, *predictor.package.policy.warnings):
        log.warning(warning)
    return predictor
