"""Score a predictor on new rows, beside the model as it is, and let its rules watch them."""

import logging
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from calibrant.core.encoded import Progress
from calibrant.core.errors import InputError
from calibrant.core.options import Reading
from calibrant.core.results import Results, header, strict
from calibrant.data import group_ids
from calibrant.decisions.policy import missed_target_warnings
from calibrant.methods.registry import BASELINE
from calibrant.scoring.judge import Judge
from calibrant.scoring.scoreboard import Scoreboard
from calibrant.scoring.units import count_units
from calibrant.scoring.verdict import base_rate_warnings, evaluation_verdict
from calibrant.serving.predictor import Predictor
from calibrant.sources.misreading import check_reading

log = logging.getLogger("calibrant")


def run_evaluate(predictor: Predictor, data: Any, reading: Reading, seed: int, progress: Progress) -> Results:
    start, package, source, selected = (
        time.perf_counter(),
        predictor.package,
        predictor.source,
        predictor.method,
    )
    label_map = None
    if reading.label_map is not None:
        source, label_map = source.mapped(reading.label_map)
        predictor = Predictor(replace(package, source=source))
    opened = source.open(data, "test", "optional", reading.columns)
    split = source.read(opened, "test", "optional", reading.columns, label_map)
    log.info(split.rows.note)
    rows, prediction, cost = predictor.run(split, cache=True, progress=progress)
    if not len(rows):
        raise InputError(
            f"The model finds no {source.units} in these rows, so there is nothing to score. Give more."
        )
    groups = group_ids(split.ids(), split.rows.groups)
    places = np.arange(len(rows)) if rows.owners is None else rows.owners.numpy()
    rows, seconds = replace(rows, groups=torch.from_numpy(groups[places])), time.perf_counter() - start
    doubts = []
    if source.ordered_outputs:
        doubts = check_reading(source.task, split, rows.logits, may_have_shifted=True)
    own = {} if package.baseline is None else {BASELINE: package.baseline.predict(rows)}
    methods: Results = {name: {"status": "ok", "reason": None, "passes": 1} for name in (*own, selected)}
    methods[selected]["passes"] = package.predictor.passes
    results: Results = header("evaluate", seed) | {
        "task": predictor.task,
        "labels": predictor.labels,
        "model": source.name,
        "selected": selected,
        "splits": {
            "test": {"role": "test", "rows": len(split), "truncated": cost.truncated, "read": split.rows.note}
        },
        "methods": methods,
        # Coarse labels are groups of the predictor's, which its rules know nothing of.
        **package.policy.monitor(
            rows if split.rows.coarse is None else replace(rows, targets=None), prediction
        ),
    }
    if rows.targets is not None:
        judge = Judge(
            "test", source.task, rows, own.get(BASELINE), split.rows.coarse, seed, [] if own else ["auroc"]
        )
        board = Scoreboard({"test": judge}, methods)
        for name, one in (own | {selected: prediction}).items():
            thresholds = package.policy.thresholds if name == selected else None
            board.add(name, {"test": one}, thresholds, thresholds)
        results["splits"]["test"] |= judge.describe()
        results |= board.figures(selected, list(methods), (places + 1).tolist())
    if split.sought is not None:
        counts = count_units(
            rows.y, places, package.policy.apply(rows, prediction), split.sought, groups, seed
        )
        results["units"] = {"name": source.units, "splits": {"test": counts}}
    results["verdict"] = evaluation_verdict(results)
    results["warnings"] = [
        *doubts,
        *base_rate_warnings(results),
        *missed_target_warnings(results),
        *split.rows.warnings,
        *source.truncation_warning("test", cost.truncated),
    ]
    results["seconds"] = {"encode": seconds, "fit": 0.0, "total": time.perf_counter() - start}
    return strict(results)
