"""`distill`."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from calibrant.core.errors import InputError
from calibrant.core.options import Loading, Option, PathLike, Reading, Splits, as_list
from calibrant.core.signature import Only, public
from calibrant.training.recipes import Precision, RunOut, StudentRecipe

if TYPE_CHECKING:
    from calibrant.engine.results import Comparison


@dataclass(frozen=True, kw_only=True)
class DistillSplits(Splits):
    val: Annotated[Any, Option("FILE", "Labelled rows that calibrate the teachers and the student.")]
    unlabelled: Annotated[
        Any, Option("FILE", "Texts for the teachers to score, and the student to learn.")
    ] = field()
    train: Annotated[Any, Option("FILE", "Labelled rows, for a second stage of training.")] = None

    def __post_init__(self) -> None:
        for name in ("unlabelled", "val"):
            if getattr(self, name) is None:
                raise InputError(f"There are no {name} rows. Give them with --{name}.")


@public(without=("label_map", "score_columns"))
def distill(
    student: Annotated[PathLike, Option("STUDENT", "A Hugging Face name or folder. It gets a new head.")],
    *,
    teacher: Annotated[Any, Option("DIR...", "Models, `finetune` ensembles or saved predictors.", "many")],
    out: RunOut,
    draws: Annotated[int | None, Option("N", "Take so many teachers from each saved posterior.")] = None,
    precision: Precision = "auto",
    splits: Annotated[DistillSplits, Only("unlabelled", "val", "train", "test")],
    loading: Annotated[Loading, Only("revision", "max_length", "trust_remote_code", "device")],
    recipe: StudentRecipe,
    reading: Reading,
) -> "Comparison":
    """Turn several teachers into one small, calibrated student.

    The student is saved as a model and as a predictor. --revision is the student's, and --labels follows the first
    teacher's outputs. To resume a run that was stopped, repeat it.

    In Python, the result's `best` is the calibrated student.

    Example:
        calibrant distill my-backbone --teacher ensemble --unlabelled texts.csv --val val.csv --out student
    """
    from calibrant.commands.distill.reading import check_distill
    from calibrant.commands.distill.run import run_distill
    from calibrant.engine.results import check_output
    from calibrant.engine.running import run_and_save
    from calibrant.engine.training.runs import MODEL_FILES
    from calibrant.training.machine import find_machine

    machine = find_machine(loading.device, precision)
    machine.processes.on_main(lambda: check_output(out, "distill", predictor=True))
    checked = check_distill(student, as_list(teacher), draws, splits, recipe, reading, loading)
    return run_and_save(
        "distill", out, partial(run_distill, checked, machine, out), machine.processes, MODEL_FILES
    )
