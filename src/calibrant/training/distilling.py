"""Distillation as a job for the loop: an unlabelled stage, and then any labelled one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calibrant.core.likelihood import Likelihood, likelihood_of
from calibrant.core.task import Task
from calibrant.models.running.batching import TokenRows
from calibrant.training import vote
from calibrant.training.learner import Learner
from calibrant.training.loop import Schedule
from calibrant.training.machine import Machine
from calibrant.training.supervised import Order

_WARMUP_SHARE = 0.06
_LABELLED_RATE = 0.25  # of the peak, since that stage only adjusts a student that has learned the task

Validator = Callable[[Tensor], dict[str, float]]
"""From the student's logits on val to its scores, `loss` among them."""


@dataclass(frozen=True, kw_only=True)
class Stages(Schedule):
    """The rate warms up and decays to 0 in each stage. GOVERN's gradient does not vanish, so it must."""

    unlabelled_steps: int

    def rate(self, step: int) -> float:
        first = self.unlabelled_steps
        steps, step, scale = (
            (first, step, 1.0) if step < first else (self.steps - first, step - first, _LABELLED_RATE)
        )
        stage = replace(self, steps=steps, warmup=round(_WARMUP_SHARE * steps))
        return scale * Schedule.rate(stage, step)


@dataclass(frozen=True)
class ScoredRows:
    """The unlabelled rows and then the labelled ones, which have the `targets`.

    `scores` are the teachers' calibrated logits, (rows, teachers, width), passed through `centred`.
    """

    rows: TokenRows
    scores: Tensor
    targets: Tensor | None

    @property
    def unlabelled(self) -> int:
        return len(self.scores) - (0 if self.targets is None else len(self.targets))


def centred(likelihood: Likelihood, logits: Tensor) -> Tensor:
    """A softmax ignores a shift of all its logits, so models are compared with the mean taken out."""
    return logits - logits.mean(-1, keepdim=True) if likelihood.coupled else logits


class Distilling:
    """The loss is the squared error from the rule's target, as a mean over columns.

    `orders` has each stage's order of rows, and its number of steps.
    """

    def __init__(
        self,
        learner: Learner,
        task: Task,
        rule: str,
        scored: ScoredRows,
        orders: Sequence[tuple[Order, int]],
        val: TokenRows,
        examine: Validator,
        machine: Machine,
    ) -> None:
        self.module, self.rate_factor = learner.module, learner.rate_factor
        self._task, self._likelihood, self._rule = task, likelihood_of(task), vote.RULES[rule]
        self._scored, self._orders, self._machine = scored, orders, machine
        self._learner, self._val, self._examine = learner, val, examine

    def micro_batches(self, step: int) -> Sequence[Sequence[int]]:
        (unlabelled, steps), (labelled, _) = self._orders
        return unlabelled.step(step) if step < steps else labelled.step(step - steps)

    def loss(self, module: nn.Module, items: Sequence[int]) -> tuple[Tensor, int]:
        scored, index = self._scored, torch.tensor(items)
        module.eval()  # Dropout would put noise into the votes.
        student = centred(self._likelihood, self._logits(module, scored.rows, items))
        teachers = scored.scores[index].to(student.device)
        if scored.targets is None or items[0] < scored.unlabelled:
            target = self._rule(student, teachers)
        else:
            labels = scored.targets[index - scored.unlabelled]
            truth = self._likelihood.dense(labels, scored.scores[index, 0]).to(student.device)
            target = vote.guided(student, teachers, truth, self._cross_entropies(teachers, truth))
        tokens = sum(len(scored.rows.columns["input_ids"][item]) for item in items)
        return (student - target).square().mean(1).sum(), tokens

    def _cross_entropies(self, teachers: Tensor, truth: Tensor) -> Tensor:
        """Each teacher's on the row's class, or on each independent label."""
        if self._likelihood.coupled:
            return self._likelihood.loss(teachers, truth[:, None])[..., None]
        return F.softplus(teachers * (1 - 2 * truth[:, None]))

    def validate(self) -> dict[str, float]:
        logits = torch.zeros(len(self._val.columns["input_ids"]), self._task.width)
        for items in self._machine.share_of(self._val):
            logits[items] = self._logits(self.module, self._val, items).cpu()
        return self._examine(self._machine.processes.total(logits))

    def _logits(self, module: nn.Module, rows: TokenRows, items: Sequence[int]) -> Tensor:
        """In float32 whatever the precision, as the votes are."""
        logits = self._learner.run(module, rows, items, self._machine.device).logits.float()
        return logits[:, 1:] - logits[:, :1] if self._task.kind == "binary" else logits
