"""Fit one method, and wrap any fitted method with its decision rules."""

import logging
from dataclasses import replace
from functools import cached_property

from calibrant.core.encoded import Progress
from calibrant.core.errors import NotApplicable
from calibrant.decisions import Detector, Targets, fit_detector, fit_policy
from calibrant.engine.choices import Choice, choice_of
from calibrant.engine.setup import Request, Setup, check, encode
from calibrant.methods.crossfit import CrossFit
from calibrant.methods.registry import BASELINE
from calibrant.serving.deployed import Deployed
from calibrant.sources.references import reference_to
from calibrant.storage.package import Package

log = logging.getLogger("calibrant")


class Deployer:
    """The detector does not depend on the method, so all of a run's predictors share one."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @cached_property
    def detector(self) -> Detector | None:
        problem, checked = self.setup.problem, self.setup.checked
        return fit_detector(
            checked.encoder.task, problem.train, problem.val, checked.request.targets, problem.seed
        )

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
        encoder, holdout = checked.encoder, self.setup.parts.get("holdout")
        policy = fit_policy(
            encoder.task,
            self.targets(name),
            detector=self.detector,
            val=problem.val,
            val_prediction=fitted.out_of_fold,
            holdout=holdout,
            holdout_prediction=None if holdout is None else predictor.predict(holdout, problem.runner),
            seed=problem.seed,
        )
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
