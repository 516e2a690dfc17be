"""Run a search's trials, and keep them in an Optuna database that a later run resumes."""

import logging
import math
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import DatabaseError

from calibrant.commands.tune.spaces import Ranges
from calibrant.commands.tune.targets import TRAINING, Tunable
from calibrant.core.encoded import Progress
from calibrant.core.errors import InputError
from calibrant.search.sampler import COST, CARBSSampler
from calibrant.training.checkpoint import check_format, check_same_run
from calibrant.training.seeds import derive

log = logging.getLogger("calibrant")
FORMAT = 1
DATABASE, CONFIG, MODEL, _RUNS = "study.db", "config.json", "model", "trials"
_STUDY, _RECORD = "tune", "calibrant"
_HOPELESS = 6  # failures with no success
# What bad settings can cause. Anything else, such as a full disk, stops the search and counts against no settings.
_FAILURES = (ValueError, ArithmeticError, RuntimeError, MemoryError)


def files_of(target: str) -> list[str]:
    """What a search may write at the top of its folder."""
    return [DATABASE, f"{DATABASE}-journal", *([MODEL, _RUNS] if target in TRAINING else [CONFIG])]


def search(
    target: Tunable, count: int, max_cost: float | None, seed: int, folder: Path, progress: Progress
) -> tuple[Ranges, list[FrozenTrial]]:
    """Go on until `count` trials have ended. The ranges are those that the search began with."""
    with _opened(folder / DATABASE) as storage:
        ranges = _begin_or_resume(storage, folder, seed, target)
        sampler = CARBSSampler(ranges, max_cost=max_cost, seed=seed)
        study = optuna.load_study(study_name=_STUDY, storage=storage, sampler=sampler)
        while True:
            trials = study.get_trials(deepcopy=False)
            ended = [trial for trial in trials if trial.state.is_finished()]
            if target.name in TRAINING:
                _keep_best_model(folder, ended)
            progress("Trials", len(ended), count)
            if len(ended) >= min(count, _HOPELESS) and all(t.state == TrialState.FAIL for t in ended):
                raise InputError(f"Every trial failed. The last said: {ended[-1].user_attrs['reason']}")
            if len(ended) >= count:
                return ranges, ended
            if stopped := [trial.number for trial in trials if trial.state == TrialState.RUNNING]:
                place = storage.get_study_id_from_name(_STUDY), stopped[0]
                trial = optuna.Trial(study, storage.get_trial_id_from_study_id_trial_number(*place))
            else:
                trial = study.ask()
            _run(trial, target, target.wishes.fixed | sampler.suggest(trial), seed, folder)


def _run(trial: optuna.Trial, target: Tunable, settings: dict[str, Any], seed: int, folder: Path) -> None:
    try:
        outcome = target.run(settings, derive(seed, trial.number) % 2**31, folder / _RUNS / str(trial.number))
        if not math.isfinite(outcome.value):
            raise FloatingPointError("Its loss on val is not finite.")
    except _FAILURES as error:
        reason = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        trial.set_user_attr("reason", reason)
        trial.study.tell(trial, state=TrialState.FAIL)
        log.info("Trial %d failed. %s", trial.number, reason)
        return
    trial.set_user_attr(COST, outcome.cost)
    trial.set_user_attr("sizes", outcome.sizes)
    trial.study.tell(trial, outcome.value)
    found = f"{target.metric} {outcome.value:.4f} for {outcome.cost:.3g} {target.unit}"
    log.info("Trial %d: %s.", trial.number, found)


@contextmanager
def _opened(path: Path) -> Iterator[optuna.storages.RDBStorage]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        # The file is opened here, since a URL cannot spell every path.
        with closing(sqlite3.connect(path)) as connection:
            try:
                storage = optuna.storages.RDBStorage(
                    "sqlite://", engine_kwargs={"creator": lambda: connection}
                )
            except (DatabaseError, optuna.exceptions.StorageInternalError) as error:
                raise InputError(f"{path} is damaged. Delete it, or choose another --out.") from error
            yield storage
    finally:
        optuna.logging.set_verbosity(verbosity)


def _begin_or_resume(storage: optuna.storages.RDBStorage, folder: Path, seed: int, target: Tunable) -> Ranges:
    """A search with other settings is refused, unless it has found nothing, in which case it starts afresh."""
    space = target.wishes.ranges | target.wishes.fixed
    settings = {"target": target.name, "seed": seed, "space": space} | target.identity
    study = optuna.create_study(study_name=_STUDY, storage=storage, load_if_exists=True)
    record = study.user_attrs.get(_RECORD)
    states = {trial.state for trial in study.get_trials(deepcopy=False)}
    if record is not None:
        check_format(folder / DATABASE, record["format"], FORMAT)
        unfailed = record["settings"] == settings and TrialState.FAIL not in states
        if unfailed or TrialState.COMPLETE in states:
            check_same_run(folder, record["settings"], settings)
            return record["ranges"]
    optuna.delete_study(study_name=_STUDY, storage=storage)
    if target.name in TRAINING:
        shutil.rmtree(folder / _RUNS, ignore_errors=True)
    study = optuna.create_study(study_name=_STUDY, storage=storage)
    study.set_user_attr(_RECORD, {"format": FORMAT, "settings": settings, "ranges": target.ranges})
    return target.ranges


def _keep_best_model(folder: Path, ended: list[FrozenTrial]) -> None:
    """Move the best trial's model to its place, and delete those of the others."""
    scored = [(trial.value, trial.number) for trial in ended if trial.value is not None]
    for trial in ended:
        if not (place := folder / _RUNS / str(trial.number)).is_dir():
            continue
        if scored and trial.number == min(scored)[1]:
            with suppress(FileNotFoundError):
                shutil.copymode(folder / MODEL, place)
            shutil.rmtree(folder / MODEL, ignore_errors=True)
            place.rename(folder / MODEL)
        else:
            shutil.rmtree(place)
    with suppress(OSError):
        (folder / _RUNS).rmdir()
