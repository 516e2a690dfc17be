"""Read the labelled rows, and fine-tune one model or each member of an ensemble."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from calibrant.core.encoded import Progress
from calibrant.core.errors import InputError
from calibrant.core.options import Loading, PathLike, Reading
from calibrant.core.results import Results, header, strict
from calibrant.core.settings import check_count
from calibrant.core.task import MULTIPLE_CHOICE, Task, parse_task_kind
from calibrant.data import Rows, overlap_warnings, read_label_names, read_rows, read_table
from calibrant.data.cells import counted, listed
from calibrant.data.questions.multiple_choice import find_questions, has_options, option_task, wants_options
from calibrant.data.table import Table
from calibrant.data.targets.discover import discover_task
from calibrant.engine.results import Result
from calibrant.engine.running import run_and_save
from calibrant.engine.training.runs import MODEL_FILES, describe_run
from calibrant.models import TextInputs
from calibrant.models.loading.provenance import (
    MEMBERS,
    Seen,
    hashes_of,
    member_folder,
    read_seen,
    records_folder,
)
from calibrant.models.text.multiple_choice import is_language_model
from calibrant.report import training as page
from calibrant.training.backbones import locate_backbone, open_tokenizer
from calibrant.training.finetuning import LabelledTexts, TrainingData, finetune_member
from calibrant.training.machine import Machine
from calibrant.training.recipes import FinetuneRecipe
from calibrant.training.record import recorded_settings

log = logging.getLogger("calibrant")


def read_training_data(
    model: Any,
    train_rows: Any,
    val_rows: Any,
    reading: Reading,
    loading: Loading,
    head: str,
    out: PathLike | None = None,
) -> TrainingData:
    """A run that `out` holds settles whether the task is multiple choice."""
    records_folder()
    declared = None if reading.task is None or wants_options(reading.task) else parse_task_kind(reading.task)
    names = None if reading.labels is None else read_label_names(reading.labels)
    source = locate_backbone(model, "model", loading.revision)
    train_table, val_table = read_table(train_rows, "train"), read_table(val_rows, "val")
    if _is_multiple_choice(source, train_table, reading, loading, head, out):
        task = option_task([train_table, val_table], reading.columns, names)
    else:
        task = discover_task(train_table, reading.columns, names=names, declared=declared)
    train = read_rows(train_table, task, reading.columns, labels="required")
    val = read_rows(val_table, task, reading.columns, labels="required", prefer=train.columns)
    learned, checked = _labelled(train), _labelled(val)
    ids = {"train": learned.inputs.ids(), "val": checked.inputs.ids()}
    seen = read_seen(source) | Seen(hashes_of(ids["train"], train.groups), hashes_of(ids["val"], val.groups))
    tokenizer = open_tokenizer(source, trust_remote_code=(trusted := loading.trust_remote_code))
    what = "target" if task.kind == "regression" else "option" if task.options else "label"
    notes = [
        train.note,
        val.note,
        f"The task is {task.name}, with {counted(len(task.labels), what)}: {listed(task.labels, 6)}.",
    ]
    if reading.task is None and not task.options and has_options(train_table):
        notes.append(
            "This trains a classifier. To train a language model's own answers, add --task multiple-choice."
        )
    for note in notes:
        log.info(note)
    warnings = [*train.warnings, *val.warnings, *overlap_warnings(ids), *_unlearnable(task, learned)]
    return TrainingData(source, tokenizer, task, learned, checked, seen, trusted, notes, warnings)


def _is_multiple_choice(
    source: str, table: Table, reading: Reading, loading: Loading, head: str, out: PathLike | None
) -> bool:
    """Without --task, only where a classifier would not even see the options."""
    if wants_options(reading.task):
        if head != "standard":
            raise InputError("Multiple choice uses the language model's own output layer. Leave --head out.")
        return True
    if reading.task is not None or head != "standard" or table.find("text"):
        return False
    trusted = loading.trust_remote_code
    if not (has_options(table, reading.columns) and is_language_model(source, trust_remote_code=trusted)):
        return False
    earlier = {} if out is None else recorded_settings(Path(out).expanduser())
    if "task" in earlier:
        return earlier["task"] == MULTIPLE_CHOICE
    return bool(find_questions(table, reading.columns).option_columns)


def _labelled(rows: Rows) -> LabelledTexts:
    assert rows.texts is not None
    return LabelledTexts(TextInputs(rows.texts, rows.pairs), torch.tensor(rows.targets))


def _unlearnable(task: Task, train: LabelledTexts) -> list[str]:
    if task.kind == "regression" or task.options:
        return []
    targets = train.targets.numpy()
    flat = targets.ravel().astype(np.int64)
    counts = targets.sum(0) if task.kind == "multilabel" else np.bincount(flat, minlength=len(task.labels))
    absent = [label for label, count in zip(task.labels, counts, strict=True) if not count]
    warning = f"No train row has the label {listed(absent, 5)}, so the model cannot learn it."
    return [warning] if absent else []


def finetune_and_save(
    data: TrainingData, recipe: FinetuneRecipe, machine: Machine, out: PathLike, members: int = 1
) -> Result:
    check_count("members", members)
    work = partial(run_finetune, data, recipe, members, machine, out)
    return run_and_save("finetune", out, work, machine.processes, (*MODEL_FILES, MEMBERS))


def run_finetune(
    data: TrainingData,
    recipe: FinetuneRecipe,
    count: int,
    machine: Machine,
    out: PathLike,
    progress: Progress,
) -> Result:
    start, folder = time.perf_counter(), Path(out).expanduser()
    if member_folder(folder, count).exists():
        raise InputError(
            f"{folder} holds a run with over {counted(count, 'member')}. Raise --members, or choose another --out."
        )
    runs = []
    for member in range(count):
        what = "Fine-tuning" if count == 1 else f"Member {member + 1} of {count}"
        place = member_folder(folder, member)
        runs.append(finetune_member(data, recipe, member, machine, place, progress, what))
    described = [describe_run(run, selected=recipe.selects) for run in runs]
    facts = runs[0].facts
    cut = f"Cut to {facts['max_length']} tokens: {facts['truncated']:,} of the texts. The rest was not read."
    results = header("finetune", recipe.seed) | {
        "model": data.source,
        "task": data.task.name,
        "labels": data.task.labels,
        "rows": {"train": len(data.train.inputs), "val": len(data.val.inputs)},
        "runs": described,
        "verdict": _verdict(data.task, recipe, described),
        "notes": data.notes,
        "warnings": data.warnings + [cut] * bool(facts["truncated"]) + _unlearned(data, described),
        "seconds": {"train": sum(run.history.seconds for run in runs), "total": time.perf_counter() - start},
    }
    return Result(page, strict(results))


def _unlearned(data: TrainingData, runs: Sequence[Results]) -> list[str]:
    if data.task.kind not in ("binary", "multiclass"):
        return []
    commonest = data.val.targets.flatten().long().bincount().max().item() / len(data.val.targets)
    if commonest == 1 or max(run["kept"]["accuracy"] for run in runs) > commonest + 1e-9:
        return []
    return [
        f"Always giving the commonest label would be right on {commonest:.1%} of val, and the model does no "
        "better. Try more --epochs or another --learning-rate, in another --out."
    ]


def _verdict(task: Task, recipe: FinetuneRecipe, runs: Sequence[Results]) -> str:
    loss = "a standardised squared error" if task.kind == "regression" else "an NLL"
    if len(runs) > 1:
        losses = [run["kept"]["loss"] for run in runs]
        return f"Trained {len(runs)} members, with {loss} on val from {min(losses):.4f} to {max(losses):.4f}."
    best, steps, planned = (runs[0][key] for key in ("kept", "steps", "planned_steps"))
    accuracy = f" and an accuracy of {best['accuracy']:.1%}" if "accuracy" in best else ""
    stopped = f" Training stopped early, at step {steps:,}." if steps < planned else ""
    weights = f"the weights of step {best['step']:,} of {planned:,}"
    if recipe.averages:
        weights = "the average weights of the later epochs"
    posterior = f" Add --methods {recipe.lora_variant} to compare, to sample the posterior around them."
    kept = f"Kept {weights}, with {loss} of {best['loss']:.4f}{accuracy} on val.{stopped}"
    return kept + posterior if recipe.variant else kept
