"""Fine-tune one model, from texts and targets to a folder that `compare` opens."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from calibrant.core.encoded import Progress, no_progress
from calibrant.core.errors import InputError
from calibrant.core.privacy import FEWEST_ROWS
from calibrant.core.settings import check_choice, check_count, check_number
from calibrant.core.task import Task
from calibrant.models import weights
from calibrant.models.inputs import TextInputs, hash_tensors
from calibrant.models.opening import choose_max_length
from calibrant.models.options import OptionScorer, PromptTokenizer, load_language_model
from calibrant.models.provenance import Seen
from calibrant.models.tokenizer import Tokenizer
from calibrant.training.backbones import HEADS, load_with_head, save_tokenizer
from calibrant.training.learner import ADAPTER, Learner
from calibrant.training.loop import Schedule, train
from calibrant.training.machine import Machine
from calibrant.training.record import Run, finish_run, finished_run
from calibrant.training.seeds import derive, generator, seeded
from calibrant.training.supervised import Labelled, Order, Supervised
from calibrant.training.variants import VARIANTS, Variant

_WARMUP_SHARE = 0.06


@dataclass(frozen=True, kw_only=True)
class Recipe:
    epochs: int = 3
    head: str = "standard"
    lora: bool = False
    lora_variant: str | None = None
    lora_rank: int = 8
    lora_blocks: int | None = None
    freeze_embeddings: bool = False
    learning_rate: float | None = None
    batch_size: int = 32
    micro_batch: int | None = None
    eval_every: int | None = None
    patience: int | None = None
    keep_last: bool = False
    max_length: int | None = None
    bootstrap: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("head", self.head, HEADS)
        check_number("learning_rate", self.learning_rate, below=1, optional=True)
        check_count("seed", self.seed, least=0)
        for name in ("epochs", "batch_size", "lora_rank"):
            check_count(name, getattr(self, name))
        for name in ("micro_batch", "eval_every", "patience", "max_length", "lora_blocks"):
            check_count(name, getattr(self, name), optional=True)
        if self.lora_variant is not None:
            check_choice("lora_variant", self.lora_variant, VARIANTS)
        for name in ("lora_variant", "lora_rank", "lora_blocks"):
            if not self.lora and getattr(self, name) != getattr(Recipe, name):
                raise InputError(f"--{name.replace('_', '-')} has no effect without --lora. Add --lora.")
        if self.averages and (self.epochs < 2 or self.patience is not None):
            raise InputError(
                f"{self.lora_variant} averages the weights of the later epochs. Give it --epochs 2 or more, "
                "and no --patience."
            )

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (5e-4 if self.lora else 5e-5)

    @property
    def variant(self) -> type[Variant] | None:
        return None if self.lora_variant is None else VARIANTS[self.lora_variant]

    @property
    def averages(self) -> bool:
        return self.variant is not None and self.variant.averages

    @property
    def selects(self) -> bool:
        """Whether the run ends on the weights that validated best."""
        return not (self.keep_last or self.averages)


@dataclass(frozen=True)
class Split:
    inputs: TextInputs
    targets: Tensor

    def digest(self) -> str:
        return rows_digest(self.inputs)[:32] + hash_tensors([self.targets])[:32]


def rows_digest(inputs: TextInputs) -> str:
    """For the model's folder. A hash of very few rows would confirm a guess, so those are only counted."""
    return inputs.digest() if len(set(inputs.ids())) >= FEWEST_ROWS else str(len(inputs))


@dataclass(frozen=True)
class Lesson:
    """What every member of an ensemble learns from."""

    source: str
    tokenizer: Tokenizer
    task: Task
    train: Split
    val: Split
    seen: Seen
    trust_remote_code: bool = False


def finetune_member(
    lesson: Lesson,
    recipe: Recipe,
    member: int,
    machine: Machine,
    folder: Path,
    progress: Progress = no_progress,
    what: str = "Fine-tuning",
) -> Run:
    """Train member number `member`, from 0, into `folder`, or go on from what the folder holds."""
    seed, task, tokenizer = derive(recipe.seed, "member", member), lesson.task, lesson.tokenizer
    options = {"trust_remote_code": lesson.trust_remote_code}
    scorer, head = None, list[str]()
    with seeded(torch.device("cpu"), seed, "head"):
        if task.options:
            classifier = load_language_model(lesson.source, **options).float()
            tokenizer = PromptTokenizer(tokenizer.inner, task.labels, classifier.config)
            scorer = OptionScorer(classifier, tokenizer)
        else:
            classifier, head = load_with_head(lesson.source, task, recipe.head, **options)
    length = choose_max_length(classifier, lesson.source, tokenizer, recipe.max_length)
    settings = asdict(recipe) | {
        "task": task.name,
        "labels_hash": derive(*task.labels),
        "training_rows_hash": lesson.train.digest(),
        "validation_rows_hash": lesson.val.digest(),
        "starting_weights_hash": weights.fingerprint(classifier.base_model),
    }
    if run := machine.processes.on_main(lambda: finished_run(folder, settings)):
        machine.processes.on_main(lambda: lesson.seen.remember(folder))  # It may come from another machine.
        return run

    rows = np.arange(len(lesson.train.inputs))
    if recipe.bootstrap:
        rows = generator(seed, "bootstrap").choice(rows, len(rows))
    learner = Learner(classifier, head, task, lesson.train.targets[rows], scorer)
    train_rows, val_rows = (_encode(s, tokenizer, length, learner) for s in (lesson.train, lesson.val))
    if recipe.freeze_embeddings:
        learner.freeze_embeddings()
    if recipe.lora:
        with seeded(torch.device("cpu"), seed, "adapters"):
            more = recipe.variant.peft_settings() if recipe.variant else {}
            learner.add_lora(recipe.lora_rank, recipe.lora_blocks, **more)
    if recipe.head == "pooled":
        learner.standardise_states(
            train_rows.rows, generator(seed, "sample").permutation(rows), machine.device
        )

    lengths = np.array([len(ids) for ids in train_rows.rows.columns["input_ids"]])
    micro_batch = recipe.micro_batch or machine.micro_batch(recipe.batch_size)
    order = Order(rows, lengths, recipe.batch_size, micro_batch, seed)
    schedule = _schedule(recipe, order.steps_per_epoch, seed)
    job = Supervised(learner, task, train_rows, val_rows, order, machine)
    with seeded(torch.device("cpu"), seed, "variant"):
        variant = recipe.variant(learner.module, learner.adapted, schedule, order) if recipe.variant else None
    after_step = variant.after_step if variant else None
    history = train(job, schedule, machine, folder, settings, progress, what, after_step)
    facts = machine.describe() | {
        "model": lesson.source,
        "learning_rate": schedule.learning_rate,
        "planned_steps": schedule.steps,
        "steps_per_epoch": order.steps_per_epoch,
        **learner.describe(),
        "max_length": length,
        "truncated": train_rows.rows.truncated + val_rows.rows.truncated,
    }
    run = Run(settings, history, facts)

    def save(staging: Path) -> None:
        posterior = variant.finish() if variant else None
        learner.save(staging)
        if posterior is not None:
            posterior.write(staging / ADAPTER)
        save_tokenizer(tokenizer, length, staging)
        lesson.seen.remember(staging)

    machine.processes.on_main(lambda: finish_run(folder, run, save))
    return run


def _encode(split: Split, tokenizer: Tokenizer, length: int | None, learner: Learner) -> Labelled:
    columns, truncated = tokenizer.encode(split.inputs, length)
    return Labelled(learner.rows(columns, truncated), split.targets)


def _schedule(recipe: Recipe, steps_per_epoch: int, seed: int) -> Schedule:
    steps = recipe.epochs * steps_per_epoch
    return Schedule(
        steps=steps,
        learning_rate=recipe.peak_rate,
        warmup=round(_WARMUP_SHARE * steps),
        floor=1.0 if recipe.averages else 0.0,
        weight_decay=0.01,
        betas=(0.9, 0.99),
        eval_every=recipe.eval_every or steps_per_epoch,
        seed=seed,
        select=recipe.selects,
        patience=recipe.patience,
    )
