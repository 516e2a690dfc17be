"""What each model costs to run. They are timed minutes or hours apart, so the clock would show the load."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from calibrant.commands.distill.teachers import Teacher
from calibrant.data import Rows
from calibrant.models import TextInputs
from calibrant.sources.base import Run, Source
from calibrant.sources.rows import Split

_TIMED_ROWS = 64


class Effort(NamedTuple):
    seconds: float
    passes: int


def model_effort(source: Source, inputs: TextInputs, device: torch.device) -> Effort:
    return Effort(_seconds(partial(source.encode, run=Run(layers=(), cache=False)), inputs, device), 1)


def teacher_efforts(teachers: Sequence[Teacher], inputs: TextInputs, device: torch.device) -> list[Effort]:
    """The ensemble's, and then each voice's. Draws may share a pass, so the first can be less than the sum."""
    together, each = Effort(0.0, 0), list[Effort]()
    for teacher in teachers:
        seconds = _seconds(partial(_score, teacher), inputs, device)
        passes = 1 if teacher.predictor is None else teacher.predictor.passes
        needed = min(passes, len(teacher.draws)) or passes
        each += [Effort(seconds / passes, 1)] * len(teacher.draws) or [Effort(seconds, passes)]
        together = Effort(together.seconds + seconds * needed / passes, together.passes + needed)
    return [together, *each]


def _score(teacher: Teacher, split: Split) -> None:
    rows, _ = teacher.source.encode(split, Run(layers=teacher.layers, cache=False))
    teacher.logits(rows)


def _seconds(run: Callable[[Split], object], inputs: TextInputs, device: torch.device) -> float:
    """For all the inputs, from an even sample: CPU time on one thread, or on an accelerator the clock's."""
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    sample = inputs.take(range(0, len(inputs), -(-len(inputs) // _TIMED_ROWS)))
    with _one_thread():
        run(Split("test", Rows(), sample.take([0])))  # The first call pays for setting up.
        start, rows = clock(), 0
        while not rows or clock() == start:  # Some systems count CPU time in coarse ticks.
            run(Split("test", Rows(), sample))
            rows += len(sample)
        return (clock() - start) * len(inputs) / rows


@contextmanager
def _one_thread() -> Iterator[None]:
    """Threads spin while they wait for each other, and on a busy machine that would count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
