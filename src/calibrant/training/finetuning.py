"""Fine-tune one model, from texts and targets to a folder that `compare` opens."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from calibrant.core.encoded import Progress
from calibrant.core.privacy import FEWEST_ROWS
from calibrant.core.task import Task
from calibrant.models.inputs import TextInputs, hash_tensors
from calibrant.models.loading import weights
from calibrant.models.loading.provenance import Seen
from calibrant.models.opening import choose_max_length
from calibrant.models.text.multiple_choice import OptionScorer, PromptTokenizer, load_language_model
from calibrant.models.text.tokenizer import Tokenizer
from calibrant.training.backbones import load_with_head
from calibrant.training.learner import ADAPTER, Learner
from calibrant.training.loop import Schedule, train
from calibrant.training.machine import Machine
from calibrant.training.recipes import FinetuneRecipe
from calibrant.training.record import TrainedRun, finish_run, finished_run
from calibrant.training.seeds import derive, generator, seeded
from calibrant.training.supervised import WARMUP_SHARE, Order, Supervised


@dataclass(frozen=True)
class LabelledTexts:
    inputs: TextInputs
    targets: Tensor

    def digest(self) -> str:
        return rows_digest(self.inputs)[:32] + hash_tensors([self.targets])[:32]


def rows_digest(inputs: TextInputs) -> str:
    """For the model's folder. A hash of very few rows would confirm a guess, so those are only counted."""
    return inputs.digest() if len(set(inputs.ids())) >= FEWEST_ROWS else str(len(inputs))


@dataclass(frozen=True)
class TrainingData:
    """What every member of an ensemble starts and learns from, read and found sound."""

    source: str
    tokenizer: Tokenizer
    task: Task
    train: LabelledTexts
    val: LabelledTexts
    seen: Seen
    trust_remote_code: bool
    notes: list[str]
    warnings: list[str]


def finetune_member(
    data: TrainingData,
    recipe: FinetuneRecipe,
    member: int,
    machine: Machine,
    folder: Path,
    progress: Progress,
    what: str,
) -> TrainedRun:
    """Train member number `member`, from 0, into `folder`, or go on from what the folder holds."""
    seed, task, tokenizer = derive(recipe.seed, "member", member), data.task, data.tokenizer
    options = {"trust_remote_code": data.trust_remote_code}
    scorer, head = None, list[str]()
    with seeded(torch.device("cpu"), seed, "head"):
        if task.options:
            classifier = load_language_model(data.source, **options).float()
            tokenizer = PromptTokenizer(tokenizer.inner, task.labels, classifier.config)
            scorer = OptionScorer(classifier, tokenizer)
        else:
            classifier, head = load_with_head(data.source, task, recipe.head, **options)
    length = choose_max_length(classifier, data.source, tokenizer, recipe.max_length)
    settings = asdict(recipe) | {
        "task": task.name,
        "labels_hash": derive(*task.labels),
        "training_rows_hash": data.train.digest(),
        "validation_rows_hash": data.val.digest(),
        "starting_weights_hash": weights.fingerprint(classifier.base_model),
    }
    if run := machine.processes.on_main(lambda: finished_run(folder, settings)):
        machine.processes.on_main(lambda: data.seen.remember(folder))  # It may come from another machine.
        return run

    rows = np.arange(len(data.train.inputs))
    if recipe.bootstrap:
        rows = generator(seed, "bootstrap").choice(rows, len(rows))
    learner = Learner(classifier, head, task, data.train.targets[rows], tokenizer, length, scorer)
    train_rows, val_rows = learner.rows(data.train.inputs), learner.rows(data.val.inputs)
    if recipe.freeze_embeddings:
        learner.freeze_embeddings()
    if recipe.lora:
        with seeded(torch.device("cpu"), seed, "adapters"):
            more = recipe.variant.peft_settings() if recipe.variant else {}
            learner.add_lora(recipe.lora_rank, recipe.lora_blocks, **more)
    if recipe.head == "pooled":
        learner.standardise_states(train_rows, generator(seed, "sample").permutation(rows), machine.device)

    order = Order.of(rows, train_rows, recipe, machine, seed)
    steps = recipe.epochs * order.steps_per_epoch
    schedule = Schedule(
        steps=steps,
        learning_rate=recipe.peak_rate,
        warmup=round(WARMUP_SHARE * steps),
        floor=1.0 if recipe.averages else 0.0,
        eval_every=recipe.eval_every or order.steps_per_epoch,
        seed=seed,
        select=recipe.selects,
        patience=recipe.patience,
    )
    job = Supervised(learner, (train_rows, data.train.targets), (val_rows, data.val.targets), order, machine)
    with seeded(torch.device("cpu"), seed, "variant"):
        variant = recipe.variant(learner.module, learner.adapted, schedule, order) if recipe.variant else None
    after_step = variant.after_step if variant else None
    history = train(job, schedule, machine, folder, settings, progress, what, after_step)
    facts = machine.describe() | {
        "model": data.source,
        "learning_rate": schedule.learning_rate,
        "planned_steps": schedule.steps,
        "steps_per_epoch": order.steps_per_epoch,
        **learner.describe(),
        "truncated": train_rows.truncated + val_rows.truncated,
    }
    run = TrainedRun(settings, history, facts)

    def save(staging: Path) -> None:
        posterior = variant.finish() if variant else None
        learner.save(staging)
        if posterior is not None:
            posterior.write(staging / ADAPTER)
        data.seen.remember(staging)

    machine.processes.on_main(lambda: finish_run(folder, run, save))
    return run
