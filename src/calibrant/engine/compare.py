"""Fit the methods, choose one on val, and only then look at the other splits."""

import logging
import time
from dataclasses import dataclass, field, replace

import pandas as pd
from torch import Tensor

from calibrant import metrics
from calibrant.core.encoded import Encoded, Progress
from calibrant.core.errors import InputError, NotApplicable, unknown_name
from calibrant.core.prediction import Prediction
from calibrant.core.results import Results, header, strict
from calibrant.decisions.policy import missed_target_warnings
from calibrant.decisions.thresholds.rule import fit_thresholds
from calibrant.engine.choices import Choice
from calibrant.engine.fit import Deployer
from calibrant.engine.setup import Checked, Request, Setup, check, encode
from calibrant.methods.crossfit import CrossFit
from calibrant.methods.registry import BASELINE
from calibrant.scoring.judge import Judge
from calibrant.scoring.selection import Selection, select_method
from calibrant.scoring.verdict import base_rate_warnings, comparison_verdict
from calibrant.serving.deployed import Deployed

log = logging.getLogger("calibrant")
_SCORED = ("val", "test", "shift")


@dataclass
class Contest:
    """The fitted methods of one comparison. Predictions and predictors are made when first asked for."""

    setup: Setup
    deployer: Deployer
    fitted: dict[str, CrossFit] = field(default_factory=dict)
    _predictions: dict[tuple[str, str], Prediction] = field(default_factory=dict)
    _deployed: dict[str, Deployed] = field(default_factory=dict)

    def prediction(self, name: str, split: str) -> Prediction:
        """On val, it is out of fold."""
        if name not in self.fitted:
            raise unknown_name("fitted method", name, self.fitted)
        if split not in self.setup.parts:
            raise unknown_name("split", split, self.setup.parts)
        if split == "val":
            return self.fitted[name].out_of_fold
        if (name, split) not in self._predictions:
            predictor = self.fitted[name].fit.predictor
            self._predictions[name, split] = predictor.predict(
                self.setup.parts[split], self.setup.problem.runner
            )
        return self._predictions[name, split]

    def deployed(self, name: str) -> Deployed:
        if name not in self._deployed:
            self._deployed[name] = self.deployer.deploy(name, self.fitted[name])
        return self._deployed[name]

    def thresholds(self, name: str, rule: str | None = None) -> Tensor | None:
        """Those that the method's predictor saves, or those of another rule."""
        val, task = self.setup.problem.val, self.setup.checked.encoder.task
        rule = rule or self.deployer.targets(name).thresholds
        return fit_thresholds(task, self.fitted[name].out_of_fold, val.y, rule, val.groups)

    def frame(self, name: str, split: str) -> pd.DataFrame:
        """Indexed by each row's position in the data that it came from."""
        prediction = self.prediction(name, split)
        frame = self.deployed(name).frame(self.setup.parts[split], prediction)
        return frame.set_axis(self.setup.checked.layout.parts[split].rows)

    def named(self, *roles: str) -> list[str]:
        parts = self.setup.checked.layout.parts
        return [name for role in roles for name, part in parts.items() if part.role == role]


def run_compare(
    request: Request,
    choices: dict[str, Choice],
    progress: Progress,
    *,
    select: str | None,
    keep_predictions: bool,
) -> tuple[Results, Contest]:
    start = time.perf_counter()
    request = request.serving(choices.values())
    checked = check(request, needs_test=True)
    if select is not None:
        _check_selectable(select, choices[select], checked, keep_predictions)
    if keep_predictions and checked.encoder.task.kind == "multilabel":  # Tuned thresholds change labels too.
        checked = replace(
            checked, request=replace(request, targets=replace(request.targets, thresholds="none"))
        )
    setup = encode(checked, progress)
    contest = Contest(setup, Deployer(setup))
    warnings, fit_start = list(setup.warnings), time.perf_counter()
    entries = _fit_all(contest, choices, progress)
    fit_seconds = time.perf_counter() - fit_start

    selection = _select(contest, choices, keep_predictions)
    if select in contest.fitted:
        selection = replace(selection, name=select, reason="It was asked for with --select.")
    elif select is not None:
        raise InputError(f"{select} was selected but could not be fitted. {entries[select]['reason']}")
    selected, task = selection.name, checked.encoder.task
    warnings += [
        f"{name} failed: {entry['reason']}" for name, entry in entries.items() if entry["status"] == "failed"
    ]
    warnings += [f"{name}: {text}" for name, fitted in contest.fitted.items() for text in fitted.fit.warnings]
    policy = contest.deployed(selected).package.policy

    judges = _score_all(contest, entries, progress)
    shown = list(dict.fromkeys([BASELINE, selected]))
    test_rows = checked.layout.parts["test"].rows
    results = header("compare", request.seed) | {
        "task": task.name,
        "labels": task.labels,
        "model": None if checked.encoder.model is None else checked.encoder.model.name,
        "adapter": None if checked.encoder.model is None else checked.encoder.adapter,
        "selected": selected,
        "selection": {
            "folds": len(setup.problem.all_folds),
            "reference": selection.reference,
            "reason": selection.reason,
            "beats_map": selection.beats_map,
            "keep_predictions": keep_predictions,
        },
        "notes": checked.layout.notes,
        "splits": _describe_splits(setup, judges),
        "methods": entries,
        "reliability": {
            split: {name: judge.reliability(contest.prediction(name, split)) for name in shown}
            for split, judge in judges.items()
        },
        "risk_coverage": {
            name: judges["test"].risk_coverage(contest.prediction(name, "test"), contest.thresholds(name))
            for name in shown
        },
        "mistakes": judges["test"].mistakes(
            contest.prediction(selected, "test"), policy.thresholds, (test_rows + 1).tolist()
        ),
        **_assess_decisions(contest, selected),
    }
    results["verdict"] = comparison_verdict(results, forced=select is not None)
    results["warnings"] = (
        base_rate_warnings(results) + missed_target_warnings(results) + list(policy.warnings) + warnings
    )
    results["encoded_rows"] = sum(cost.computed for cost in setup.costs.values())
    results["seconds"] = {"encode": setup.seconds, "fit": fit_seconds, "total": time.perf_counter() - start}
    return strict(results), contest


def _check_selectable(name: str, choice: Choice, checked: Checked, keep_predictions: bool) -> None:
    if obstacle := checked.obstacle(choice):
        raise InputError(f"{name} cannot be selected here. {obstacle}")
    if keep_predictions and not choice.entry.keeps_predictions:
        raise InputError(f"{name} can change predictions. Leave out --select or --keep-predictions.")


def _fit_all(contest: Contest, choices: dict[str, Choice], progress: Progress) -> dict[str, Results]:
    """Each method's entry in the results. Only the baseline's failure ends the run."""
    entries: dict[str, Results] = {}
    for done, (name, choice) in enumerate(choices.items()):
        progress("methods", done, len(choices))
        try:
            if obstacle := contest.setup.checked.obstacle(choice):
                raise NotApplicable(obstacle)
            fitted = contest.fitted[name] = choice.fit(contest.setup.problem)
        except NotApplicable as reason:
            entries[name] = {"status": "skipped", "reason": str(reason)}
        except Exception as error:
            if name == BASELINE:
                raise
            log.debug("%s failed", name, exc_info=True)
            entries[name] = {"status": "failed", "reason": f"{type(error).__name__}: {error}"}
        else:
            entries[name] = {
                "status": "ok",
                "reason": None,
                "method": choice.entry.name,
                "summary": choice.entry.summary,
                "settings": choice.method.settings(),
                "diagnostics": fitted.fit.diagnostics,
                "fit_seconds": fitted.seconds,
                "passes": fitted.fit.predictor.passes,
            }
    progress("methods", len(choices), len(choices))
    contest.setup.problem.shared.clear()
    return entries


def _select(contest: Contest, choices: dict[str, Choice], keep_predictions: bool) -> Selection:
    problem = contest.setup.problem
    losses = {
        name: problem.likelihood.nll(fit.out_of_fold, problem.val.y) for name, fit in contest.fitted.items()
    }
    allowed = [name for name in losses if choices[name].entry.keeps_predictions or not keep_predictions]
    assert problem.val.groups is not None
    columns = 1 if problem.likelihood.coupled else problem.val.logits.shape[1]
    task = contest.setup.checked.encoder.task
    classifiers = {} if task.kind == "regression" else contest.fitted
    right = {name: metrics.correct(task, fit.out_of_fold, problem.val.y) for name, fit in classifiers.items()}
    return select_method(losses, allowed, problem.val.groups, columns, right)


def _score_all(contest: Contest, entries: dict[str, Results], progress: Progress) -> dict[str, Judge]:
    setup, checked = contest.setup, contest.setup.checked
    task, test = checked.encoder.task, checked.layout.parts["test"]
    cost, share = setup.costs[test.source], len(test) / len(checked.splits[test.source])
    for name, fitted in contest.fitted.items():
        start, predictor = time.perf_counter(), fitted.fit.predictor
        contest.prediction(name, "test")
        forward = cost.seconds + (cost.member_seconds if predictor.reads_members else 0.0)
        if predictor.watcher is not None:  # Once saved, the pass that was just timed is its only one.
            forward = 0.0
        entries[name]["predict_seconds"] = time.perf_counter() - start + share * forward
    judges = {
        split: Judge(
            split,
            task,
            setup.parts[split],
            contest.prediction(BASELINE, split),
            checked.splits[checked.layout.parts[split].source].rows.coarse,
            setup.problem.seed,
        )
        for split in contest.named(*_SCORED)
    }
    rule = checked.request.targets.thresholds
    for done, name in enumerate(contest.fitted, 1):
        thresholds = contest.thresholds(name), contest.thresholds(name, "f1" if rule == "auto" else rule)
        for split, judge in judges.items():
            # Thresholds were set on val, so val cannot score them.
            judge.record(entries[name], contest.prediction(name, split), *thresholds * (split != "val"))
        progress("scores", done, len(contest.fitted))
    return judges


def _describe_splits(setup: Setup, judges: dict[str, Judge]) -> dict[str, Results]:
    return {
        name: {
            "role": part.role,
            "rows": len(part),
            "truncated": setup.costs[name].truncated if part.source == name else 0,
            "read": setup.checked.splits[name].rows.note if part.source == name else "Split off val.",
        }
        | (judges[name].describe() if name in judges else {})
        for name, part in setup.checked.layout.parts.items()
    }


def _assess_decisions(contest: Contest, selected: str) -> Results:
    setup, policy = contest.setup, contest.deployed(selected).package.policy

    def outcome(split: str) -> tuple[Encoded, Prediction]:
        rows, given = setup.parts[split], setup.checked.splits.get(split)
        coarse = given is not None and given.rows.coarse is not None
        return replace(rows, targets=None) if coarse else rows, contest.prediction(selected, split)

    shifts, ood = ({name: outcome(name) for name in contest.named(role)} for role in ("shift", "ood"))
    return policy.measure(contest.deployer.evidence(contest.fitted[selected]), outcome("test"), shifts, ood)
