"""`pretrain`. Its work is in `engine.training`, since `tune` runs it too."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from calibrant.core.options import Loading, Option, PathLike, Reading
from calibrant.core.signature import Only, public
from calibrant.training.recipes import Precision, PretrainRecipe, RunOut

if TYPE_CHECKING:
    from calibrant.engine.results import Result


@public(closing="Model, for finetune: {out}")
def pretrain(
    *,
    corpus: Annotated[
        PathLike, Option("PATH", "A text, JSON Lines or Parquet file, a folder, a glob, or fineweb-edu.")
    ],
    out: RunOut,
    precision: Precision = "auto",
    recipe: PretrainRecipe,
    reading: Annotated[Reading, Only("text_column", "encoding")],
    loading: Annotated[Loading, Only("device")],
) -> "Result":
    """Train a GPT-2 from random weights.

    To resume a run that was stopped, repeat it.

    Example:
        calibrant pretrain --corpus books/ --out lm
    """
    from calibrant.engine.running import run_and_save
    from calibrant.engine.training.pretrain import check_pretrain, run_pretrain
    from calibrant.engine.training.runs import MODEL_FILES
    from calibrant.training.machine import find_machine

    machine = find_machine(loading.device, precision)
    plan = check_pretrain(corpus, recipe, reading.text_column)
    return run_and_save(
        "pretrain", out, partial(run_pretrain, plan, machine, out), machine.processes, MODEL_FILES
    )
