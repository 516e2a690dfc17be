"""The record of a finished run. It is written last, so a folder that has one holds a whole model."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from calibrant.core.errors import InputError
from calibrant.core.files import atomic
from calibrant.training.checkpoint import CHECKPOINT, History, check_format, check_same_run, read_checkpoint
from calibrant.training.staging import staged

log = logging.getLogger("calibrant")
FORMAT = 1
RECORD = "training.json"


@dataclass(frozen=True)
class TrainedRun:
    """`facts` are what the command adds, such as the number of parameters and the device."""

    settings: Mapping[str, Any]
    history: History
    facts: Mapping[str, Any]


def read_run(folder: Path) -> TrainedRun | None:
    path = folder / RECORD
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        check_format(path, stored["format"], FORMAT)
        return TrainedRun(stored["settings"], History(**stored["history"]), stored["facts"])
    except (OSError, KeyError, TypeError, json.JSONDecodeError, UnicodeError) as error:
        raise InputError(f"{path} is damaged. Train again in another --out.") from error


def recorded_settings(folder: Path) -> Mapping[str, Any]:
    """Those of the run in `folder`, finished or not. Empty if there is none."""
    if run := read_run(folder):
        return run.settings
    path = folder / CHECKPOINT
    return read_checkpoint(path, with_tensors=False).settings if path.is_file() else {}


def finished_run(folder: Path, settings: Mapping[str, Any]) -> TrainedRun | None:
    """The run in `folder`, if it is over. One with other settings is refused, whether it is over or not."""
    if run := read_run(folder):
        check_same_run(folder, run.settings, settings)
        (folder / CHECKPOINT).unlink(missing_ok=True)  # left by a kill just after the record was written
        log.info("The run in %s is over, so it is not trained again.", folder)
    elif stopped := recorded_settings(folder):
        # A run that ran out of memory goes on with a smaller micro-batch.
        check_same_run(folder, stopped, {name: settings[name] for name in settings if name != "micro_batch"})
    return run


def finish_run(folder: Path, run: TrainedRun, save: Callable[[Path], None]) -> None:
    """Move in what `save` writes, then write the record, and only then drop the checkpoint."""
    with staged(folder) as staging:
        save(staging)
    with atomic(folder / RECORD) as temporary:
        temporary.write_text(json.dumps({"format": FORMAT} | asdict(run), allow_nan=False), encoding="utf-8")
    (folder / CHECKPOINT).unlink(missing_ok=True)
