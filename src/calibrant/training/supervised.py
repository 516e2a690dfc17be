"""Fine-tuning as a job for the loop: labelled rows, batched by length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from calibrant.core.likelihood import likelihood_of
from calibrant.models.running.batching import CPU_TOKENS, TokenRows
from calibrant.training.learner import Learner
from calibrant.training.machine import Machine
from calibrant.training.recipes import HeadRecipe
from calibrant.training.seeds import generator

_SORTED_TOGETHER = 50  # micro-batches: more would save little padding, and keep the same rows together
WARMUP_SHARE = 0.06
_CPU_MICRO_BATCH = 16  # It ignores the number of processes, so that the result does too.


@dataclass
class Order:
    """Which rows each step sees. `rows` may repeat some, and every epoch shows each of its entries once."""

    rows: np.ndarray
    lengths: np.ndarray
    batch_size: int
    micro_batch: int
    seed: int
    _current: tuple[int, list[list[list[int]]]] | None = field(default=None, init=False)

    @staticmethod
    def of(rows: np.ndarray, tokens: TokenRows, recipe: HeadRecipe, machine: Machine, seed: int) -> "Order":
        lengths = np.array([len(ids) for ids in tokens.columns["input_ids"]])
        share = math.ceil(recipe.batch_size / machine.processes.count)
        micro_batch = recipe.micro_batch or (_CPU_MICRO_BATCH if machine.device.type == "cpu" else share)
        return Order(rows, lengths, recipe.batch_size, micro_batch, seed)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def step(self, step: int) -> list[Sequence[int]]:
        """The micro-batches of the step with this number, from 0."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._current is None or self._current[0] != epoch:
            self._current = epoch, self.epoch(epoch)
        return [part for batch in self._current[1][position] for part in _without_waste(batch, self.lengths)]

    def epoch(self, number: int) -> list[list[list[int]]]:
        """Steps of micro-batches. Rows of like length share a micro-batch, and a step mixes the lengths."""
        random = generator(self.seed, "epoch", number)
        rows = random.permutation(self.rows)
        steps = [
            [min(self.micro_batch, size - start) for start in range(0, size, self.micro_batch)]
            for size in np.diff([*range(0, len(rows), self.batch_size), len(rows)]).tolist()
        ]
        sizes = [size for step in steps for size in step]
        batches: dict[int, list[int]] = {}
        used = 0
        for first in range(0, len(sizes), _SORTED_TOGETHER):
            slots = range(first, min(first + _SORTED_TOGETHER, len(sizes)))
            pool = rows[used : (used := used + sum(sizes[slot] for slot in slots))]
            pool = pool[np.argsort(self.lengths[pool], kind="stable")]
            for slot in random.permutation(slots).tolist():
                batches[slot], pool = pool[: sizes[slot]].tolist(), pool[sizes[slot] :]
        ordered = (batches[slot] for slot in range(len(sizes)))
        return [[next(ordered) for _ in step] for step in steps]


def _without_waste(batch: Sequence[int], lengths: np.ndarray) -> list[Sequence[int]]:
    """Split a micro-batch that is mostly padding: one very long text would multiply its memory many times."""
    own = lengths[list(batch)]
    if len(own) * own.max() <= max(2 * own.sum(), CPU_TOKENS):
        return [batch]
    rows, long = np.asarray(batch), 2 * own > own.max()
    return [rows[long].tolist(), *_without_waste(rows[~long].tolist(), lengths)]


Labelled = tuple[TokenRows, Tensor]
"""Rows and their targets."""


class Supervised:
    """The loss is the task's negative log likelihood, as `compare` reports it.

    For regression it is the squared error of the standardised targets.
    """

    def __init__(
        self, learner: Learner, train: Labelled, val: Labelled, order: Order, machine: Machine
    ) -> None:
        self.module, self.rate_factor, self.micro_batches = learner.module, learner.rate_factor, order.step
        self._learner, self._task, self._train, self._val = learner, learner.task, train, val
        self._order, self._machine, self._likelihood = order, machine, likelihood_of(learner.task)

    def loss(self, module: nn.Module, items: Sequence[int]) -> tuple[Tensor, int]:
        logits, dense, penalty = self._run(module, *self._train, items)
        losses = self._losses(logits, dense) + penalty
        return losses.sum(), int(self._order.lengths[list(items)].sum())

    def validate(self) -> dict[str, float]:
        sums, (rows, targets) = torch.zeros(2, dtype=torch.float64), self._val
        for items in self._machine.share_of(rows):
            logits, dense, _ = self._run(self.module, rows, targets, items)
            if self._task.kind == "multiclass":
                right = logits.argmax(1) == dense.argmax(1)
            else:
                right = ((logits > 0) == (dense > 0.5)).all(1)
            sums += torch.stack([self._losses(logits, dense).sum(), right.sum()]).cpu()
        loss, accuracy = (self._machine.processes.total(sums) / len(targets)).tolist()
        return {"loss": loss} | ({} if self._task.kind == "regression" else {"accuracy": accuracy})

    def _run(
        self, module: nn.Module, rows: TokenRows, targets: Tensor, items: Sequence[int]
    ) -> tuple[Tensor, Tensor, Tensor | float]:
        """Logits and dense targets, both (rows, width), and any penalty."""
        logits, penalty = self._learner.run(module, rows, items, self._machine.device)
        targets = self._learner.standardise(targets[list(items)])
        if targets.is_floating_point():
            targets = targets.float()
        return logits, self._likelihood.dense(targets.to(logits.device), logits), penalty

    def _losses(self, logits: Tensor, dense: Tensor) -> Tensor:
        if self._task.kind == "regression":
            return (logits - dense).square().mean(1)
        return self._likelihood.loss(logits, dense) / (1 if self._likelihood.coupled else self._task.width)
