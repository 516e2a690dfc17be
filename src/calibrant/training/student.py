"""Make a student from a backbone, train it on its teachers' scores, and save it as an ordinary model."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from calibrant.core.encoded import Progress
from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.models.inputs import TextInputs
from calibrant.models.loading import weights
from calibrant.models.loading.provenance import Seen
from calibrant.models.opening import choose_max_length
from calibrant.models.running.batching import TokenRows
from calibrant.training.backbones import load_with_head, open_tokenizer, save_tokenizer
from calibrant.training.distilling import Distilling, ScoredRows, Stages, Validator
from calibrant.training.finetuning import Split, rows_digest
from calibrant.training.learner import Learner
from calibrant.training.loop import train
from calibrant.training.machine import Machine
from calibrant.training.recipes import StudentRecipe
from calibrant.training.record import Run, finish_run, finished_run
from calibrant.training.seeds import derive, generator, seeded
from calibrant.training.supervised import Order


@dataclass(frozen=True)
class StudentData:
    """The rows that a student learns from. `teachers` is a hash of all that decides their scores."""

    task: Task
    unlabelled: TextInputs
    train: Split | None
    val: Split
    teachers: str
    seen: Seen


class Student:
    """A backbone under a new head. Making one checks the backbone and the recipe, and trains nothing."""

    def __init__(
        self, source: str, recipe: StudentRecipe, data: StudentData, trust_remote_code: bool
    ) -> None:
        self.source, self.recipe, self.data = source, recipe, data
        task, options = data.task, {"trust_remote_code": trust_remote_code}
        with seeded(torch.device("cpu"), recipe.seed, "head"):
            classifier, head = load_with_head(source, task, recipe.head, **options)
        if recipe.blocks is not None:
            keep_blocks(classifier, recipe.blocks, source, with_top=recipe.head == "standard")
        _reset_pooler(classifier)
        self._tokenizer = open_tokenizer(source, **options)
        self._length = choose_max_length(classifier, source, self._tokenizer, recipe.max_length)
        self._settings: Mapping[str, Any] = asdict(recipe) | {
            "task": task.kind,
            "labels_hash": derive(*task.labels),
            "teachers_hash": data.teachers,
            "unlabelled_rows_hash": rows_digest(data.unlabelled),
            "training_rows_hash": None if data.train is None else data.train.digest(),
            "validation_rows_hash": data.val.digest(),
            "starting_weights_hash": weights.fingerprint(classifier.base_model),
        }
        self._learner = Learner(classifier, head, task, data.val.targets)

    def finished(self, folder: Path) -> Run | None:
        if run := finished_run(folder, self._settings):
            self.data.seen.remember(folder)  # It may come from another machine.
        return run

    def learn(
        self, scores: Tensor, examine: Validator, machine: Machine, folder: Path, progress: Progress
    ) -> Run:
        """Train into `folder`, or go on from its checkpoint. `scores` are as in `ScoredRows`."""
        recipe, data, learner = self.recipe, self.data, self._learner
        labelled = [] if data.train is None else [data.train.inputs]
        rows, val = self._tokenise(data.unlabelled, *labelled), self._tokenise(data.val.inputs)
        scored = ScoredRows(rows, scores, None if data.train is None else data.train.targets)
        if recipe.freeze_embeddings:
            learner.freeze_embeddings()
        if recipe.head == "pooled":
            shuffled = generator(recipe.seed, "sample").permutation(len(scores))
            learner.standardise_states(rows, shuffled, machine.device)

        orders = self._orders(scored, machine)
        (first, unlabelled_steps), steps = orders[0], sum(count for _, count in orders)
        schedule = Stages(
            steps=steps,
            unlabelled_steps=unlabelled_steps,
            learning_rate=recipe.learning_rate,
            warmup=0,
            floor=0.0,
            weight_decay=0.01,
            betas=(0.9, 0.99),
            eval_every=first.steps_per_epoch,
            seed=recipe.seed,
            select=True,
        )
        job = Distilling(learner, data.task, recipe.rule, scored, orders, val, examine, machine)
        history = train(job, schedule, machine, folder, self._settings, progress, "Distilling")
        facts = machine.describe() | {
            "model": self.source,
            "planned_steps": steps,
            "unlabelled_steps": unlabelled_steps,
            **learner.describe(),
            "max_length": self._length,
            "truncated": rows.truncated,
        }
        run = Run(self._settings, history, facts)
        machine.processes.on_main(lambda: finish_run(folder, run, self._save))
        return run

    def _tokenise(self, *parts: TextInputs) -> TokenRows:
        columns, truncated = zip(*(self._tokenizer.encode(part, self._length) for part in parts), strict=True)
        joined = {name: [row for part in columns for row in part[name]] for name in columns[0]}
        return self._learner.rows(joined, sum(truncated))

    def _orders(self, scored: ScoredRows, machine: Machine) -> list[tuple[Order, int]]:
        recipe = self.recipe
        micro_batch = recipe.micro_batch or machine.micro_batch(recipe.batch_size)
        lengths = np.array([len(ids) for ids in scored.rows.columns["input_ids"]])
        stages = np.split(np.arange(len(lengths)), [scored.unlabelled])
        orders: list[tuple[Order, int]] = []
        for rows, epochs in zip(stages, (recipe.epochs, recipe.labelled_epochs), strict=True):
            seed = derive(recipe.seed, "stage", len(orders))
            order = Order(rows, lengths, recipe.batch_size, micro_batch, seed)
            orders.append((order, epochs * order.steps_per_epoch))
        return orders

    def _save(self, staging: Path) -> None:
        self._learner.save(staging)
        save_tokenizer(self._tokenizer, self._length, staging)
        self.data.seen.remember(staging)


@torch.no_grad()
def _reset_pooler(classifier: Any) -> None:
    """BERT's pooler is part of the head. Many backbones hold an untrained one, which all but erases its input."""
    dense = getattr(getattr(classifier.base_model, "pooler", None), "dense", None)
    if isinstance(dense, nn.Linear):
        nn.init.eye_(dense.weight)
        nn.init.zeros_(dense.bias)


def keep_blocks(classifier: Any, count: int, source: str, *, with_top: bool) -> None:
    """Drop all but the lowest `count` blocks, from the module and from its config.

    `with_top` gives the last of them the top block's weights, if they fit. A standard head reads one token, and
    the lower blocks have not learned to gather the text there.
    """
    config = classifier.config.get_text_config()
    depth = getattr(config, "num_hidden_layers", None)
    stacks = {
        name: part
        for name, part in classifier.named_modules()
        if isinstance(part, nn.ModuleList) and len(part) == depth
    }
    outermost = [name for name in stacks if not name.startswith(tuple(f"{other}." for other in stacks))]
    if depth is None or len(outermost) != 1:
        raise InputError(
            f"{source} is not one plain stack of blocks, so --blocks cannot shorten it. Give a smaller model."
        )
    if count > depth:
        raise InputError(f"blocks is {count}, but {source} has only {depth}. Lower it.")
    stack = stacks[outermost[0]]
    top, last = stack[-1].state_dict(), stack[count - 1].state_dict()
    if with_top and [(name, t.shape) for name, t in top.items()] == [
        (name, t.shape) for name, t in last.items()
    ]:
        stack[count - 1].load_state_dict(top)
    del stack[count:]
    for name, value in list(vars(config).items()):
        if isinstance(value, list) and len(value) == depth and "layer" in name:  # such as layer_types
            setattr(config, name, value[:count])
    config.num_hidden_layers = count
