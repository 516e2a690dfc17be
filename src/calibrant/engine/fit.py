"""Fit one method, and wrap any fitted method with its decision rules."""

import logging
from dataclasses import replace
from typing import Any

from calibrant.core.encoded import Progress
from calibrant.core.errors import NotApplicable
from calibrant.decisions.policy import fit_policy
from calibrant.decisions.rule import Evidence, Predicted
from calibrant.decisions.targets import Targets
from calibrant.engine.choices import Choice, choice_of
from calibrant.engine.setup import Request, Setup, check, encode
from calibrant.methods.crossfit import CrossFit
from calibrant.methods.registry import BASELINE
from calibrant.serving.deployed import Deployed
from calibrant.sources.references import reference_to
from calibrant.storage.package import Package

log = logging.getLogger("calibrant")


class Deployer:
    """All of a run's predictors share the rules' work that does not depend on the method."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._shared: dict[str, Any] = {}

    def evidence(self, fitted: CrossFit, holdout: Predicted | None = None) -> Evidence:
        problem = self.setup.problem
        val, task = (problem.val, fitted.out_of_fold), self.setup.checked.encoder.task
        return Evidence(task, problem.train, val, holdout, problem.seed, self._shared)

    def targets(self, name: str) -> Targets:
        """`map` is the model as it is, so it gets thresholds only if the user names a rule."""
        targets = self.setup.checked.request.targets
        return replace(targets, thresholds="none") if self._as_it_is(name) else targets

    def _as_it_is(self, name: str) -> bool:
        checked = self.setup.checked
        automatic = checked.request.targets.thresholds == "auto"
        return name == BASELINE and automatic and checked.encoder.task.kind == "multilabel"

    def deploy(self, name: str, fitted: CrossFit) -> Deployed:
        problem, checked, predictor = self.setup.problem, self.setup.checked, fitted.fit.predictor
        encoder, rows = checked.encoder, self.setup.parts.get("holdout")
        holdout = None if rows is None else (rows, predictor.predict(rows, problem.runner))
        policy = fit_policy(self.targets(name), self.evidence(fitted, holdout))
        if not predictor.reads_members:
            encoder = replace(encoder, models=encoder.models[:1])
        package = Package(
            encoder.task,
            name,
            predictor,
            choice_of(BASELINE).method.fit(problem),
            policy,
            checked.splits["val"].rows.columns,
            checked.request.scores,
            tuple(map(reference_to, encoder.models)),
        )
        return Deployed(package, encoder)


def run_fit(request: Request, choice: Choice, progress: Progress) -> Deployed:
    checked = check(request.serving([choice]), needs_test=False)
    if obstacle := checked.obstacle(choice):
        raise NotApplicable(f"{choice.entry.name} does not apply here. {obstacle}")
    setup = encode(checked, progress)
    fitted = choice.fit(setup.problem)
    deployed = Deployer(setup).deploy(choice.entry.name, fitted)
    for warning in (*setup.warnings, *fitted.fit.warnings, *deployed.package.policy.warnings):
        log.warning(warning)
    return deployed
