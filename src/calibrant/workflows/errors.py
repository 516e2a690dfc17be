"""`audit errors`: a predictor's quality in production, where only some rows get a label."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from calibrant.audits.errors import features as build
from calibrant.audits.errors.audit import FOLDS, ErrorAudit, Settings
from calibrant.audits.errors.features import Features
from calibrant.core.encoded import Progress
from calibrant.core.errors import InputError
from calibrant.data import Columns, group_ids
from calibrant.metrics import Estimate, brier, correct
from calibrant.workflows.errors_reading import PartlyLabelled, read_partly_labelled
from calibrant.workflows.predict import Deployed
from calibrant.workflows.results import Results, header, strict

log = logging.getLogger("calibrant")
COMMAND = "audit errors"
ASSUMPTION = (
    "Labels are assumed missing at random: whether a row was checked may depend on the predictor's outputs, the "
    "text and the metadata, but not on anything else that tells whether it was wrong. If rows get labels because "
    "someone complained, the estimates are too gloomy, and no test on this file can show it."
)
_SIGNALS = ("entropy", "epistemic", "abstain", "ood_score", "ood")
_FEW_EFFECTIVE_ROWS = 100
_MUCH_AT_FLOOR = 0.02


def run_errors(
    deployed: Deployed,
    data: Any,
    columns: Columns,
    feature_columns: Sequence[str],
    propensity_column: str | None,
    settings: Settings,
    progress: Progress,
) -> Results:
    start, task, model = time.perf_counter(), deployed.package.task, deployed.encoder.model
    if task.kind == "regression":
        raise InputError("audit errors takes a classifier. For a regressor's errors, use calibrant.DDRLasso.")
    given = read_partly_labelled(deployed, data, columns, feature_columns, propensity_column)
    split, labelled = given.split, given.labelled
    log.info(split.rows.note)
    groups = group_ids(split.ids(), split.rows.groups)
    if (distinct := len(np.unique(groups[labelled]))) < 2 * FOLDS:
        raise InputError(
            f"The labelled rows are only {distinct} distinct rows or groups. Label at least {2 * FOLDS}, or "
            "name a finer --group-column."
        )
    encoded, prediction, cost = deployed.run(split, cache=True, progress=progress)
    frame, fit_start = deployed.frame(encoded, prediction), time.perf_counter()

    wrong = ~correct(task, prediction, encoded.y, deployed.package.policy.thresholds)
    failed = np.where(labelled, wrong.numpy(), np.nan)
    audit = _audit(given, frame, failed, groups, settings)
    ceiling = 2 if prediction.mean.shape[1] > 1 and task.kind != "multilabel" else 1
    squared = audit.outcome(np.where(labelled, brier(task, prediction, encoded.y).numpy() / ceiling, np.nan))
    results: Results = header(COMMAND, int(settings.seed)) | {
        "task": task.name,
        "labels": task.labels,
        "model": None if model is None else model.name,
        "selected": deployed.method,
        "rows": len(split),
        "labelled": labelled.sum(),
        "estimates": {
            "accuracy": audit.success.doubly_robust(),
            "brier": _times(squared.doubly_robust(), ceiling),
        },
        "naive": {"accuracy": audit.success.naive(), "brier": _times(squared.naive(), ceiling)},
        "mean_confidence": frame["confidence"].mean(),
        "reliability": audit.reliability(frame["confidence"].to_numpy(np.float64)),
        "overlap": audit.overlap(),
        "features": _with_examples(audit.effects(), split.rows.texts),
        "metadata": list(given.metadata),
        "settings": {
            "loss": settings.loss,
            "propensity_model": "known" if given.propensity is not None else str(settings.propensity_model),
            "outcome_model": str(settings.outcome_model),
            "min_propensity": settings.min_propensity,
            "false_discovery_rate": settings.false_discovery_rate,
        },
        "assumption": ASSUMPTION,
        "notes": [split.rows.note],
    }
    results["verdict"] = _verdict(results)
    results["warnings"] = [
        *_sampling_warnings(encoded.y.numpy()[labelled], failed[labelled], len(split)),
        *_overlap_warnings(results),
        *given.warnings,
        *split.rows.warnings,
        *deployed.encoder.truncation_warning("input", cost.truncated),
    ]
    end = time.perf_counter()
    results["seconds"] = {"encode": fit_start - start, "fit": end - fit_start, "total": end - start}
    return strict(results)


def _audit(
    given: PartlyLabelled, frame: pd.DataFrame, failed: np.ndarray, groups: np.ndarray, settings: Settings
) -> ErrorAudit:
    rows, labelled = given.split.rows, given.labelled
    parts = [build.column_features(name, cells, labelled) for name, cells in given.metadata.items()]
    if rows.texts is not None:
        texts = rows.texts if rows.pairs is None else list(map("{} {}".format, rows.texts, rows.pairs))
        parts.append(build.text_features(texts, labelled))
    signals = {name: frame[name].to_numpy(np.float64) for name in _SIGNALS if name in frame}
    return ErrorAudit(
        failed,
        build.doubt_signals(frame["confidence"].to_numpy(np.float64), signals),
        build.value_flags("prediction", list(map(str, frame["prediction"])), labelled),
        Features.joined(parts, len(failed)),
        groups,
        given.propensity,
        replace(settings, seed=int(settings.seed)),
    )


def _times(estimate: Estimate, factor: float) -> Results:
    return {key: factor * value for key, value in estimate.items() if isinstance(value, float)}


def _with_examples(effects: list[Results], texts: Sequence[str] | None) -> list[Results]:
    """The text of a failed row, for each finding."""
    for effect in effects:
        if texts is not None and effect["significant"] and len(effect.get("failed_rows", ())):
            effect["example"] = texts[effect["failed_rows"][0] - 1][:300]
    return effects


def _verdict(results: Results) -> str:
    found, naive = results["estimates"]["accuracy"], results["naive"]["accuracy"]
    text = (
        f"Accuracy over all {results['rows']:,} rows is about {found['value']:.1%} "
        f"({found['low']:.1%} to {found['high']:.1%})."
    )
    if results["labelled"] < results["rows"]:
        text += f" The {results['labelled']:,} labelled rows alone suggest {naive['value']:.1%}."
    if not results["features"]:
        return text
    count = sum(effect["significant"] for effect in results["features"])
    verb = "predicts" if count == 1 else "predict"
    return f"{text} Of the {len(results['features']):,} features examined, {count or 'none'} clearly {verb} failure."


def _sampling_warnings(targets: np.ndarray, failed: np.ndarray, rows: int) -> list[str]:
    """Signs, in the labelled rows, that getting a label depended on the label."""
    if len(failed) == rows or not (failed.all() or (targets == targets[0]).all()):
        return []
    sign = "is a mistake" if failed.all() else "has the same label"
    return [
        f"Every labelled row {sign}. If other rows were checked and left blank, the labels are not missing at "
        "random, and the estimates mean nothing. Give every checked row its label, whatever it was."
    ]


def _overlap_warnings(results: Results) -> list[str]:
    overlap, warnings = results["overlap"], []
    if overlap["share_at_floor"] > _MUCH_AT_FLOOR:
        warnings.append(
            f"{overlap['share_at_floor']:.0%} of the rows had almost no chance of a label. Their part of the "
            "estimates is extrapolated, and the intervals may be too narrow. Label a small random sample of all rows."
        )
    if overlap["effective_rows"] < _FEW_EFFECTIVE_ROWS:
        warnings.append(
            f"The labels are worth only {overlap['effective_rows']:.0f} randomly chosen ones, so the intervals "
            "are rough. Label more of the kinds of row that are seldom checked."
        )
    return warnings
