"""`finetune`. Its work is in `engine.training`, since `tune` and `study emotions` run it too."""

from typing import TYPE_CHECKING, Annotated, Any

from calibrant.core.options import Loading, Option, PathLike, Reading
from calibrant.core.signature import Only, public
from calibrant.training.recipes import FinetuneRecipe, Precision, RunOut

if TYPE_CHECKING:
    from calibrant.engine.results import Result


@public(without=("label_map", "score_columns"), closing="Model, for compare: {out}")
def finetune(
    model: Annotated[PathLike, Option("MODEL", "A Hugging Face name or folder.")],
    *,
    train: Annotated[Any, Option("FILE", "Labelled rows to train on.")],
    val: Annotated[Any, Option("FILE", "Labelled rows that choose the checkpoint.")],
    out: RunOut,
    members: Annotated[int, Option("N", "Train a deep ensemble of so many models.")] = 1,
    precision: Precision = "auto",
    loading: Annotated[Loading, Only("revision", "max_length", "trust_remote_code", "device")],
    recipe: FinetuneRecipe,
    reading: Reading,
) -> "Result":
    """Fine-tune a model, or an ensemble, for `compare`.

    The labels are those in --train, unless --labels lists them. To resume a run that was stopped, repeat it.

    Example:
        calibrant finetune distilbert/distilroberta-base --train train.csv --val val.csv --out classifier
    """
    from calibrant.engine.training.finetune import finetune_and_save, read_training_data
    from calibrant.training.machine import find_machine

    machine = find_machine(loading.device, precision)
    data = read_training_data(model, train, val, reading, loading, recipe.head, out)
    return finetune_and_save(data, recipe, machine, out, members)
