"""`distill`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

from calibrant.commands.distill import page
from calibrant.commands.distill.reading import DistillRequest, check_distill
from calibrant.commands.distill.run import run_distill
from calibrant.core.arguments import PathLike, as_list, decoding
from calibrant.core.options import Reopening
from calibrant.core.results import strict
from calibrant.data import Columns
from calibrant.engine.progress import progress_bar
from calibrant.engine.results import Comparison, check_output
from calibrant.engine.training.runs import MODEL_FILES
from calibrant.storage.runs import RunFolder
from calibrant.training.machine import find_machine
from calibrant.training.recipes import StudentRecipe


@decoding
def distill(
    student: PathLike,
    *,
    teacher: Any,
    unlabelled: Any,
    val: Any,
    out: PathLike,
    train: Any = None,
    test: Any = None,
    rule: str = "govern",
    draws: int | None = None,
    blocks: int | None = None,
    head: str = "standard",
    epochs: int = 5,
    labelled_epochs: int = 1,
    freeze_embeddings: bool = False,
    learning_rate: float = 3e-4,
    batch_size: int = 32,
    micro_batch: int | None = None,
    task: str | None = None,
    labels: PathLike | Sequence[str] | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    max_length: int | None = None,
    trust_remote_code: bool = False,
    seed: int = 0,
    encoding: str | None = None,
    device: str | None = None,
    precision: str = "auto",
) -> Comparison:
    """Train one small model on its teachers' scores, and save it in `out` as a model and as a predictor.

    `teacher` lists models, `finetune` ensembles and predictors. The result's `best` is the calibrated student.
    The same call resumes a run that was stopped. docs/training.md describes every argument.
    """
    given = dict(locals())
    request = DistillRequest(
        student=student,
        teachers=as_list(teacher),
        unlabelled=unlabelled,
        val=val,
        train=train,
        test=test,
        recipe=StudentRecipe(**{field.name: strict(given[field.name]) for field in fields(StudentRecipe)}),
        draws=strict(draws),
        task=task,
        labels=labels,
        columns=Columns(text_column, text_pair_column, label_column, group_column),
        loading=Reopening(device=device, trust_remote_code=trust_remote_code),
    )
    machine = find_machine(device, precision)
    machine.processes.on_main(lambda: check_output(out, "distill", predictor=True))
    school = check_distill(request)
    with ExitStack() as stack:
        machine.processes.on_main(lambda: stack.enter_context(RunFolder(out, "distill", MODEL_FILES).held()))
        with progress_bar() as progress:
            result = Comparison(page, *run_distill(school, machine, Path(out).expanduser(), progress))
        machine.processes.on_main(lambda: result.save(out))
    return result
