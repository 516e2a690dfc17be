"""`study emotions`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from calibrant.core.errors import InputError
from calibrant.core.options import Chance, Loading, Option, PathLike, Reading
from calibrant.core.settings import check_count
from calibrant.core.signature import Only, public
from calibrant.training.recipes import FinetuneRecipe, RunOut

if TYPE_CHECKING:
    from calibrant.engine.results import Comparison


@public()
def study_emotions(
    *,
    out: RunOut,
    model: Annotated[Any, Option("MODEL", "A model that is fine-tuned on GoEmotions.")] = None,
    backbone: Annotated[
        PathLike | None, Option("MODEL", "The model to fine-tune: GPT-2, or on a CPU DistilGPT-2.")
    ] = None,
    epochs: Annotated[int | None, Option("N", "Epochs of fine-tuning: 10, or on a CPU 1.")] = None,
    dropout_rows: Annotated[
        int | None, Option("N", "Test rows for mc-dropout-full: all, or on a CPU 500.")
    ] = None,
    loading: Annotated[Loading, Only("trust_remote_code", "device")],
    chance: Chance,
) -> "Comparison":
    """Compare the methods on GoEmotions and EmoInt.

    Without --model, it first fine-tunes a backbone, into the folder `model` of --out. To resume, repeat it.

    Example:
        calibrant study emotions --out study
    """
    from calibrant.commands.study_emotions import page
    from calibrant.commands.study_emotions import run as study
    from calibrant.data import public as sets
    from calibrant.engine.progress import progress_bar
    from calibrant.engine.results import Comparison, check_output
    from calibrant.engine.training.finetune import finetune_and_save, read_training_data
    from calibrant.training.machine import find_machine

    if model is not None and (backbone is not None or epochs is not None):
        raise InputError(
            "--model is fine-tuned already, so --backbone and --epochs have no effect. Leave them out."
        )
    check_count("dropout_rows", dropout_rows, optional=True)
    machine = find_machine(loading.device)
    processes, on_cpu = machine.processes, machine.device.type == "cpu"
    processes.on_main(lambda: check_output(out, study.COMMAND, predictor=True))
    root, warnings = processes.gather(lambda: sets.fetch([sets.GOEMOTIONS, sets.EMOINT]))[processes.rank]
    place = Path(out).expanduser() / "model"
    training = None
    if model is None:
        settings: dict[str, Any] = study.RECIPES["cpu" if on_cpu else "accelerator"] | {
            name: value for name, value in (("model", backbone), ("epochs", epochs)) if value is not None
        }
        start, files = settings.pop("model"), root / sets.GOEMOTIONS.name
        reading = Reading(task="multilabel", labels=files / "emotions.txt")
        recipe = FinetuneRecipe(**settings, head="pooled", seed=chance.seed)
        rows = read_training_data(
            start, files / "train.tsv", files / "dev.tsv", reading, loading, recipe.head
        )
        training = finetune_and_save(rows, recipe, machine, place).results
    request = study.study_request(place if model is None else model, root, loading, chance.seed, processes)
    if model is not None:
        study.check_emotion_model(request)
    limit = dropout_rows or (study.CPU_DROPOUT_ROWS if on_cpu else None)
    with progress_bar() as progress:
        result = Comparison(page, *study.run_study(request, limit, progress))
    result.results["warnings"][:0] = warnings
    result.results["study"]["finetune"] = training
    processes.on_main(lambda: result.save(out))
    return result
