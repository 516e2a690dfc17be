"""`pretrain`, `finetune`, `hellaswag` and `study_emotions`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

from calibrant.commands.hellaswag.run import run_hellaswag
from calibrant.commands.study_emotions import run as study
from calibrant.core.arguments import PathLike, decoding
from calibrant.core.encoded import Progress
from calibrant.core.errors import InputError
from calibrant.core.results import Results, strict
from calibrant.core.settings import check_count
from calibrant.data import Columns
from calibrant.engine.progress import progress_bar
from calibrant.engine.results import Comparison, Result, check_output
from calibrant.engine.training.finetune import OUTPUTS, FinetuneRequest, check_finetune, run_finetune
from calibrant.engine.training.pretrain import check_pretrain, run_pretrain
from calibrant.engine.training.runs import MODEL_FILES
from calibrant.storage.runs import RunFolder
from calibrant.training.finetuning import Recipe
from calibrant.training.machine import Machine, find_machine


@decoding
def pretrain(
    *,
    corpus: PathLike,
    out: PathLike,
    preset: str = "tiny",
    tokens: int | None = None,
    width: int | None = None,
    layers: int | None = None,
    tokenizer: PathLike | None = None,
    text_column: str | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    micro_batch: int | None = None,
    eval_every: int | None = None,
    hellaswag: PathLike | None = None,
    hellaswag_items: int | None = None,
    seed: int = 0,
    encoding: str | None = None,
    device: str | None = None,
    precision: str = "auto",
) -> Result:
    """Train a GPT-2 from random weights into `out`. The same call resumes a run that was stopped.

    `corpus` is a file, folder or pattern, or "fineweb-edu". docs/training.md describes every argument.
    """
    machine = find_machine(device, precision)
    changes = {
        "tokens": tokens,
        "width": width,
        "layers": layers,
        "learning_rate": learning_rate,
        "batch_size": batch_size,
        "micro_batch": micro_batch,
    }
    plan = check_pretrain(
        corpus,
        preset,
        strict(changes) | {"tokenizer": None if tokenizer is None else str(tokenizer)},
        text_column=text_column,
        eval_every=eval_every,
        hellaswag=hellaswag,
        hellaswag_items=hellaswag_items,
        seed=strict(seed),
    )
    return _train("pretrain", MODEL_FILES, out, machine, lambda *rest: run_pretrain(plan, machine, *rest))


@decoding
def finetune(
    model: PathLike,
    *,
    train: Any,
    val: Any,
    out: PathLike,
    epochs: int = 3,
    head: str = "standard",
    lora: bool = False,
    lora_variant: str | None = None,
    lora_rank: int = 8,
    lora_blocks: int | None = None,
    freeze_embeddings: bool = False,
    members: int = 1,
    bootstrap: bool = False,
    learning_rate: float | None = None,
    batch_size: int = 32,
    micro_batch: int | None = None,
    eval_every: int | None = None,
    patience: int | None = None,
    keep_last: bool = False,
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
) -> Result:
    """Fine-tune a Hugging Face name or folder into `out`, which `compare` then takes as its model.

    The same call resumes a run that was stopped. docs/training.md describes every argument.
    """
    given = dict(locals())
    request = FinetuneRequest(
        model=model,
        train=train,
        val=val,
        recipe=Recipe(**{field.name: strict(given[field.name]) for field in fields(Recipe)}),
        members=members,
        task=task,
        labels=labels,
        columns=Columns(text_column, text_pair_column, label_column, group_column),
        trust_remote_code=trust_remote_code,
        out=out,
    )
    machine = find_machine(device, precision)
    course = check_finetune(request)
    return _train("finetune", OUTPUTS, out, machine, lambda *rest: run_finetune(course, machine, *rest))


def _train(
    command: str,
    names: Sequence[str],
    out: PathLike,
    machine: Machine,
    run: Callable[[Path, Progress], Results],
) -> Result:
    """Every process trains. Only the main one holds the folder, and writes the report."""
    with ExitStack() as stack:

        def claim() -> None:
            check_output(out, command)
            stack.enter_context(RunFolder(out, command, names).held())

        machine.processes.on_main(claim)
        with progress_bar() as progress:
            result = Result(run(Path(out).expanduser(), progress))
        machine.processes.on_main(lambda: result.save(out))
    return result


@decoding
def hellaswag(
    model: PathLike,
    data: PathLike,
    *,
    items: int | None = None,
    out: PathLike | None = None,
    trust_remote_code: bool = False,
    seed: int = 0,
    encoding: str | None = None,
    device: str | None = None,
) -> Result:
    """The HellaSwag accuracy of a causal language model, on all the items in `data` or on `items` random ones."""
    machine = find_machine(device, "float32")
    machine.processes.on_main(lambda: check_output(out, "hellaswag"))
    with progress_bar() as progress:
        result = Result(run_hellaswag(model, data, items, seed, trust_remote_code, machine, progress))
    if out is not None:
        machine.processes.on_main(lambda: result.save(out))
    return result


def study_emotions(
    *,
    out: PathLike,
    model: Any = None,
    backbone: PathLike | None = None,
    epochs: int | None = None,
    dropout_rows: int | None = None,
    trust_remote_code: bool = False,
    seed: int = 0,
    device: str | None = None,
) -> Comparison:
    """Reproduce the emotion study. The same call resumes it. docs/training.md describes it.

    `model` has been fine-tuned on GoEmotions already. Without one, `backbone` is fine-tuned into `out/model`.
    """
    if model is not None and (backbone is not None or epochs is not None):
        raise InputError(
            "--model is fine-tuned already, so --backbone and --epochs have no effect. Leave them out."
        )
    check_count("dropout_rows", dropout_rows, optional=True)
    machine = find_machine(device)
    processes, on_cpu = machine.processes, machine.device.type == "cpu"
    processes.on_main(lambda: check_output(out, study.COMMAND, predictor=True))
    data = processes.gather(study.fetch_study_data)[processes.rank]
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code, "seed": seed, "device": device}
    place = Path(out).expanduser() / "model"
    request = study.study_request(place if model is None else model, data, processes=processes, **options)
    training = None
    if model is None:
        recipe = study.RECIPES["cpu" if on_cpu else "accelerator"]
        recipe = recipe | {
            name: value for name, value in (("model", backbone), ("epochs", epochs)) if value is not None
        }
        reading = {name: getattr(request, name) for name in ("train", "val", "labels", "task")}
        training = finetune(**recipe, **reading, **options, head="pooled", out=place).results
    else:
        study.check_emotion_model(request)
    limit = dropout_rows or (study.CPU_DROPOUT_ROWS if on_cpu else None)
    with progress_bar() as progress:
        result = Comparison(*study.run_study(request, data, limit, progress))
    result.results["study"]["finetune"] = training
    processes.on_main(lambda: result.save(out))
    return result
