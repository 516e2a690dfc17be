"""The one training loop: AdamW with warm-up and cosine decay, accumulation, clipping, selection and resuming.

A step is a list of micro-batches that depends on the step's number alone. Each has its own dropout seed, and the
processes deal them out in turn. So one process, many, and a resumed run all follow the same path.
"""

import logging
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from calibrant.core.encoded import Progress, no_progress
from calibrant.core.errors import InputError
from calibrant.training.checkpoint import CHECKPOINT, Checkpoint, History, read_checkpoint, write_checkpoint
from calibrant.training.machine import Machine
from calibrant.training.seeds import seeded

log = logging.getLogger("calibrant")
CHECKPOINT_SECONDS = 300.0
_MAX_GRADIENT_NORM = 1.0


class Job(Protocol):
    """What is trained, and on what. An item is a labelled row, or a window of a corpus."""

    module: nn.Module

    def micro_batches(self, step: int) -> Sequence[Sequence[int]]:
        """The items of this step, from 0."""

    def loss(self, module: nn.Module, items: Sequence[int]) -> tuple[Tensor, int]:
        """The loss summed over the items, and the number of tokens in them."""

    def validate(self) -> dict[str, float]:
        """Scores on held-out data, `loss` among them. Every process calls it, and gets the same."""

    def rate_factor(self, parameter: str) -> float:
        """What multiplies the learning rate of the parameter with this name."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """With `select`, the run ends on the weights that validated best. `patience` counts evaluations."""

    steps: int
    learning_rate: float
    eval_every: int
    seed: int
    warmup: int = 0
    floor: float = 0.0
    weight_decay: float = 0.01
    betas: tuple[float, float] = (0.9, 0.99)
    select: bool = False
    patience: int | None = None

    def rate(self, step: int) -> float:
        """Linear up to the learning rate over `warmup` steps, then half a cosine down to `floor` times it."""
        if step < self.warmup:
            return self.learning_rate * (step + 1) / self.warmup
        cosine = (1 + math.cos(math.pi * (step - self.warmup) / (self.steps - self.warmup))) / 2
        return self.learning_rate * (self.floor + (1 - self.floor) * cosine)

    def is_over(self, history: History) -> bool:
        if self.patience is not None and history.evaluations:
            stale = sum(scores["step"] > history.best["step"] for scores in history.evaluations)
            if stale >= self.patience:
                return True
        return history.step >= self.steps


def train(
    job: Job,
    schedule: Schedule,
    machine: Machine,
    folder: Path,
    settings: Mapping[str, Any],
    progress: Progress = no_progress,
    what: str = "Training",
    after_step: Callable[[int], None] | None = None,
) -> History:
    """Train `job.module` in place, from the checkpoint in `folder` if it has one.

    `settings` go into each checkpoint, for `finished_run` to check.
    `after_step` gets each step's number, from 0, before its weights are validated or saved.
    """
    run = _Run(job, schedule, machine)
    path = folder / CHECKPOINT
    if any(found := machine.processes.gather(path.exists)):
        if not all(found):
            raise InputError(f"Only some processes can see {path}. Put --out on storage that they all share.")
        run.restore(read_checkpoint(path))
        log.info("Resuming the run in %s after step %d of %d.", folder, run.history.step, schedule.steps)
    history, saved = run.history, time.monotonic()
    progress(what, history.step, schedule.steps)
    while not schedule.is_over(history):
        run.step()
        if after_step is not None:
            after_step(history.step - 1)
        due = history.step % schedule.eval_every == 0 or history.step == schedule.steps
        if due:
            run.validate()
        if machine.processes.is_main and (due or time.monotonic() - saved >= CHECKPOINT_SECONDS):
            write_checkpoint(path, Checkpoint(settings, history, run.tensors()))
            saved = time.monotonic()
        progress(what, history.step, schedule.steps)
    if schedule.select:
        run.load_weights(run.best)
    job.module.eval()
    return history


class _Run:
    def __init__(self, job: Job, schedule: Schedule, machine: Machine) -> None:
        self.job, self.schedule, self.machine = job, schedule, machine
        self.history = History()
        self.best: dict[str, Tensor] = {}
        module = job.module.to(machine.device)
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        stored = module.state_dict().keys()
        self.weights = self.parameters | {name: t for name, t in module.named_buffers() if name in stored}
        self.optimiser = self._optimiser()
        self.wrapped: Any = module if machine.processes.count == 1 else _data_parallel(module)

    def _optimiser(self) -> torch.optim.Optimizer:
        """Biases and normalisation gains are not decayed."""
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in self.parameters.items():
            decay = self.schedule.weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault((self.job.rate_factor(name), decay), []).append(parameter)
        kinds = [{"params": own, "factor": key[0], "weight_decay": key[1]} for key, own in groups.items()]
        fused = self.machine.device.type in ("cpu", "cuda")
        return torch.optim.AdamW(kinds, betas=self.schedule.betas, fused=fused)

    def step(self) -> None:
        start, step, processes = time.perf_counter(), self.history.step, self.machine.processes
        batches = self.job.micro_batches(step)
        items = sum(map(len, batches))
        # A process with nothing to do must still join the exchange of gradients, so it runs one item for nothing.
        own = [(n, batches[n], 1 / items) for n in range(processes.rank, len(batches), processes.count)]
        own = own or [(0, batches[0][:1], 0.0)]
        losses, tokens = [], 0
        self.wrapped.train()
        for position, (number, batch, weight) in enumerate(own, 1):
            waits = processes.count > 1 and position < len(own)
            exchange = self.wrapped.no_sync() if waits else nullcontext()
            with exchange, seeded(self.machine.device, self.schedule.seed, step, number), torch.enable_grad():
                with self.machine.autocast():
                    loss, count = self.job.loss(self.wrapped, batch)
                (loss * (weight * processes.count)).backward()  # The exchange takes a mean over processes.
            losses.append(loss.detach() * weight)
            tokens += count if weight else 0
        norm = nn.utils.clip_grad_norm_(self.parameters.values(), _MAX_GRADIENT_NORM)
        sums = torch.tensor([torch.stack(losses).sum().item(), tokens], dtype=torch.float64)
        mean, total = processes.total(sums).tolist()
        self._check_finite(mean + norm.item())
        for group in self.optimiser.param_groups:
            group["lr"] = self.schedule.rate(step) * group["factor"]
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.history.losses.append(mean)
        self.history.tokens += int(total)
        self.history.seconds += time.perf_counter() - start

    def validate(self) -> None:
        self.job.module.eval()
        with torch.no_grad(), self.machine.autocast():
            scores = {"step": self.history.step} | self.job.validate()
        self._check_finite(scores["loss"])
        self.history.evaluations.append(scores)
        if self.schedule.select and self.history.best is scores:
            self.best = {name: t.detach().to("cpu", copy=True) for name, t in self.weights.items()}

    def _check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise InputError(
                f"Training diverged at step {self.history.step + 1}: the loss or its gradient is not finite. "
                f"Start again in another --out with a --learning-rate below {self.schedule.learning_rate:g}."
            )

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        if {name: t.shape for name, t in self.weights.items()} != {n: t.shape for n, t in weights.items()}:
            raise InputError(
                "The checkpoint's weights do not fit the model. Delete it to train from the start."
            )
        for name, tensor in self.weights.items():
            tensor.copy_(weights[name])

    def tensors(self) -> dict[str, Tensor]:
        tensors = {f"weights/{name}": tensor for name, tensor in self.weights.items()}
        tensors |= {f"best/{name}": tensor for name, tensor in self.best.items()}
        for name, parameter in self.parameters.items():
            moments = self.optimiser.state.get(parameter, {})
            tensors |= {f"adam/{name}/{key}": tensor for key, tensor in moments.items()}
        return tensors

    def restore(self, checkpoint: Checkpoint) -> None:
        self.load_weights(checkpoint.part("weights"))
        self.history, self.best = checkpoint.history, checkpoint.part("best")
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        ordered = [names[id(p)] for group in self.optimiser.param_groups for p in group["params"]]
        state = {n: moments for n, name in enumerate(ordered) if (moments := checkpoint.part(f"adam/{name}"))}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state})


def _data_parallel(module: nn.Module) -> nn.Module:
    """Not through an `Accelerator`, whose precision is global: it would override ours, and then fix the caller's."""
    if any(os.environ.get(f"ACCELERATE_USE_{way}", "").lower() == "true" for way in ("FSDP", "DEEPSPEED")):
        raise InputError(
            "Accelerate is set up for FSDP or DeepSpeed, but calibrant trains data-parallel. Launch with "
            "--multi_gpu instead."
        )
    # Some backbones hold a pooler that no output depends on.
    return DistributedDataParallel(module, find_unused_parameters=True)
