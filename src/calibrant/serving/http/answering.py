"""The predictor's columns for several requests at once. One request's fault never reaches another."""

import logging
import traceback
from typing import Any

import numpy as np
import pandas as pd

from calibrant.core.columns import Columns
from calibrant.core.errors import InputError
from calibrant.serving.http.refusals import Refusal
from calibrant.serving.http.requests import Job, Row
from calibrant.serving.predictor import Predictor

log = logging.getLogger("calibrant")

Units = list[dict[str, Any]]
"""What `predict` adds for one row: one record, or one for each smaller unit, such as an entity."""


def warm_up(predictor: Predictor) -> None:
    """The first run inspects the model, which no client should wait for."""
    try:
        sample = predictor.source.sample()
    except InputError:  # Tensors of an unknown shape cannot be made up.
        return
    predictor.frame(*predictor.run(sample)[:2])


def answer(predictor: Predictor, jobs: list[Job]) -> list[list[Units] | Exception]:
    alike: dict[object, list[int]] = {}
    for index, job in enumerate(jobs):
        alike.setdefault(job.form, []).append(index)
    results: dict[int, list[Units] | Exception] = {}
    for indices in alike.values():
        results.update(zip(indices, _in_halves(predictor, [jobs[i] for i in indices]), strict=True))
    return [results[index] for index in range(len(jobs))]


def _in_halves(predictor: Predictor, jobs: list[Job]) -> list[list[Units] | Exception]:
    """An error is given only to a job that raises it alone, so its message quotes no one else's row."""
    try:
        found = iter(_predict(predictor, [row for job in jobs for row in job.rows], uncut=jobs[0].uncut))
        return [[next(found) for _ in job.rows] for job in jobs]
    except Exception as error:
        if len(jobs) == 1:
            return [_refusal(error)]
    half = len(jobs) // 2
    return _in_halves(predictor, jobs[:half]) + _in_halves(predictor, jobs[half:])


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, InputError):
        return Refusal(422, str(error))
    place = traceback.extract_tb(error.__traceback__)[-1]  # The message may quote a text.
    log.warning(f"A request failed with {type(error).__name__}, at line {place.lineno} of {place.filename}.")
    return Refusal(424, f"The predictor failed with {type(error).__name__}.")


def _predict(predictor: Predictor, rows: list[Row], *, uncut: bool) -> list[Units]:
    source, found = predictor.source, list[Units]()
    data = pd.DataFrame(rows, dtype=object) if isinstance(rows[0], dict) else np.array(rows)
    for chunk in source.stream(data, Columns()):
        split = source.read(chunk, "input", "none", Columns())
        encoded, prediction, cost = predictor.run(split)
        if uncut and cost.truncated:
            raise InputError("A text is longer than the model reads. Shorten it, or set truncate to true.")
        frame = predictor.frame(encoded, prediction)
        names, units = frame.columns.tolist(), [Units() for _ in range(len(split))]
        owners = range(len(split)) if encoded.owners is None else encoded.owners.tolist()
        for row, cells in zip(owners, frame.to_numpy(object).tolist(), strict=True):
            units[row].append(dict(zip(names, cells, strict=True)))
        found += units
    if len(found) != len(rows):
        raise InputError(f"The {len(rows):,} rows were read as {len(found):,}. Send flat rows.")
    return found
