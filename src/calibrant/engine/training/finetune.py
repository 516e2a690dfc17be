"""Read the labelled rows, and fine-tune one model or each member of an ensemble."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from calibrant.core.encoded import Progress
from calibrant.core.errors import InputError
from calibrant.core.results import Results, header, strict
from calibrant.core.settings import check_count
from calibrant.core.task import MULTIPLE_CHOICE, Task, parse_task_kind
from calibrant.data import Columns, Rows, overlap_warnings, read_label_names, read_rows, read_table
from calibrant.data.cells import counted, listed
from calibrant.data.discover import discover_task
from calibrant.data.options import find_questions, has_options, option_task, wants_options
from calibrant.data.table import Table
from calibrant.engine.training.runs import MODEL_FILES, describe_run
from calibrant.models import TextInputs, huggingface
from calibrant.models.options import is_language_model
from calibrant.models.provenance import MEMBERS, Seen, hashes_of, member_folder, read_seen, records_folder
from calibrant.training.backbones import open_tokenizer
from calibrant.training.finetuning import Lesson, Recipe, Split, finetune_member
from calibrant.training.machine import Machine
from calibrant.training.record import recorded_settings

log = logging.getLogger("calibrant")
OUTPUTS = (*MODEL_FILES, MEMBERS)


@dataclass(frozen=True, kw_only=True)
class FinetuneRequest:
    model: Any
    train: Any
    val: Any
    recipe: Recipe
    members: int = 1
    task: str | None = None
    labels: Any = None
    columns: Columns = field(default_factory=Columns)
    trust_remote_code: bool = False
    out: Any = None


@dataclass(frozen=True)
class Course:
    """A request whose inputs have been read and found sound."""

    request: FinetuneRequest
    lesson: Lesson
    notes: list[str]
    warnings: list[str]


def check_finetune(request: FinetuneRequest) -> Course:
    check_count("members", request.members)
    records_folder()
    if not isinstance(request.model, str | Path):
        raise InputError(
            "Give the model as a Hugging Face name or a folder, so that a run can be resumed from it."
        )
    declared = None if request.task is None or wants_options(request.task) else parse_task_kind(request.task)
    names = None if request.labels is None else read_label_names(request.labels)
    source = huggingface.locate(request.model)
    train_table, val_table = read_table(request.train, "train"), read_table(request.val, "val")
    if _is_multiple_choice(request, source, train_table):
        task = option_task([train_table, val_table], request.columns, names)
    else:
        task = discover_task(train_table, request.columns, names=names, declared=declared)
    train = read_rows(train_table, task, request.columns, labels="required")
    val = read_rows(val_table, task, request.columns, labels="required", prefer=train.columns)
    splits = {"train": _split(train), "val": _split(val)}
    ids = {name: split.inputs.ids() for name, split in splits.items()}
    seen = read_seen(source) | Seen(hashes_of(ids["train"], train.groups), hashes_of(ids["val"], val.groups))
    tokenizer = open_tokenizer(source, trust_remote_code=request.trust_remote_code)
    lesson = Lesson(source, tokenizer, task, splits["train"], splits["val"], seen, request.trust_remote_code)
    what = "target" if task.kind == "regression" else "option" if task.options else "label"
    notes = [
        train.note,
        val.note,
        f"The task is {task.name}, with {counted(len(task.labels), what)}: {listed(task.labels, 6)}.",
    ]
    if request.task is None and not task.options and has_options(train_table):
        notes.append(
            "This trains a classifier. To train a language model's own answers, add --task multiple-choice."
        )
    for note in notes:
        log.info(note)
    warnings = [*train.warnings, *val.warnings, *overlap_warnings(ids), *_unlearnable(task, splits["train"])]
    return Course(request, lesson, notes, warnings)


def _is_multiple_choice(request: FinetuneRequest, source: str, table: Table) -> bool:
    """Without --task, only where a classifier would not even see the options."""
    trust = {"trust_remote_code": request.trust_remote_code}
    if wants_options(request.task):
        if request.recipe.head != "standard":
            raise InputError("Multiple choice uses the language model's own output layer. Leave --head out.")
        return True
    if request.task is not None or request.recipe.head != "standard":
        return False
    if (
        table.find("text")
        or not has_options(table, request.columns)
        or not is_language_model(source, **trust)
    ):
        return False
    earlier = {} if request.out is None else recorded_settings(Path(request.out).expanduser())
    if "task" in earlier:
        return earlier["task"] == MULTIPLE_CHOICE
    return bool(find_questions(table, request.columns).option_columns)


def _split(rows: Rows) -> Split:
    assert rows.texts is not None
    return Split(TextInputs(rows.texts, rows.pairs), torch.tensor(rows.targets))


def _unlearnable(task: Task, train: Split) -> list[str]:
    if task.kind == "regression" or task.options:
        return []
    targets = train.targets.numpy()
    flat = targets.ravel().astype(np.int64)
    counts = targets.sum(0) if task.kind == "multilabel" else np.bincount(flat, minlength=len(task.labels))
    absent = [label for label, count in zip(task.labels, counts, strict=True) if not count]
    return (
        [f"No train row has the label {listed(absent, 5)}, so the model cannot learn it."] if absent else []
    )


def run_finetune(course: Course, machine: Machine, folder: Path, progress: Progress) -> Results:
    start, request, lesson, count = time.perf_counter(), course.request, course.lesson, course.request.members
    if member_folder(folder, count).exists():
        raise InputError(
            f"{folder} holds a run with over {counted(count, 'member')}. Raise --members, or choose another --out."
        )
    runs = []
    for member in range(count):
        what = "Fine-tuning" if count == 1 else f"Member {member + 1} of {count}"
        place = member_folder(folder, member)
        runs.append(finetune_member(lesson, request.recipe, member, machine, place, progress, what))
    described = [describe_run(run, selected=request.recipe.selects) for run in runs]
    facts = runs[0].facts
    cut = f"Cut to {facts['max_length']} tokens: {facts['truncated']:,} of the texts. The rest was not read."
    results = header("finetune", request.recipe.seed) | {
        "model": lesson.source,
        "task": lesson.task.name,
        "labels": lesson.task.labels,
        "rows": {"train": len(lesson.train.inputs), "val": len(lesson.val.inputs)},
        "runs": described,
        "verdict": _verdict(lesson.task, request.recipe, described),
        "notes": course.notes,
        "warnings": course.warnings + [cut] * bool(facts["truncated"]) + _unlearned(lesson, described),
        "seconds": {"train": sum(run.history.seconds for run in runs), "total": time.perf_counter() - start},
    }
    return strict(results)


def _unlearned(lesson: Lesson, runs: Sequence[Results]) -> list[str]:
    if lesson.task.kind not in ("binary", "multiclass"):
        return []
    commonest = lesson.val.targets.flatten().long().bincount().max().item() / len(lesson.val.targets)
    if commonest == 1 or max(run["kept"]["accuracy"] for run in runs) > commonest + 1e-9:
        return []
    return [
        f"Always giving the commonest label would be right on {commonest:.1%} of val, and the model does no "
        "better. Try more --epochs or another --learning-rate, in another --out."
    ]


def _verdict(task: Task, recipe: Recipe, runs: Sequence[Results]) -> str:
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
    return f"Kept {weights}, with {loss} of {best['loss']:.4f}{accuracy} on val.{stopped}" + posterior * bool(
        recipe.variant
    )
