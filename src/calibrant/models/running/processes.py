"""The processes that `accelerate launch` or `torchrun` started, or the only one."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from calibrant.core.errors import InputError
from calibrant.core.launch import is_launched

T = TypeVar("T")

# The others wait while the main process tokenises a corpus or fits methods, which can take hours.
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class Processes:
    """Every process must make the same calls to `total`, `gather` and `on_main`, in the same order."""

    rank: int = 0
    count: int = 1
    device: torch.device | None = None
    """The device that the launcher gave this process."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def total(self, values: Tensor) -> Tensor:
        """The sum over processes, on the CPU."""
        if self.count > 1:
            values = values.to("cpu", copy=True)
            torch.distributed.all_reduce(values, group=_patient_group(torch.distributed.group.WORLD))
        return values.cpu()

    def gather(self, work: Callable[[], T]) -> list[T]:
        """What `work` returns in each process, by rank. Bad input that one of them meets stops them all."""
        if self.count == 1:
            return [work()]
        outcome: T | InputError
        try:
            outcome = work()
        except InputError as error:
            outcome = error
        outcomes: list[Any] = [None] * self.count
        torch.distributed.all_gather_object(outcomes, outcome, _patient_group(torch.distributed.group.WORLD))
        for other in outcomes:
            if isinstance(other, InputError):
                raise other
        return outcomes

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` in the main process alone. The others wait, and get its result."""
        return self.gather(lambda: [work()] if self.is_main else [])[0][0]


ALONE = Processes()
_group_is_ours = False


def launched(device: str | None = None) -> Processes:
    """Join the processes that a launcher started. `device` is the user's choice, if there is one."""
    global _group_is_ours
    if not is_launched():
        return ALONE
    if device is not None and ":" in str(device):
        raise InputError(
            f"The launcher gives each process a device, so {device} cannot be chosen. Leave it out."
        )
    own = torch.device("cpu")
    if device != "cpu" and torch.cuda.is_available():
        own = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.cuda.set_device(own)
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo" if own.type == "cpu" else "nccl", timeout=_PATIENCE)
        _group_is_ours = True
        atexit.register(_leave)
    _patient_group(torch.distributed.group.WORLD)  # Making it waits for all, so do so before any long work.
    return Processes(torch.distributed.get_rank(), torch.distributed.get_world_size(), own)


@cache
def _patient_group(_world: Any) -> Any:
    """Where the processes wait for each other. A script's own NCCL group would give up after ten minutes."""
    return torch.distributed.new_group(backend="gloo", timeout=_PATIENCE)


def sharing(device: str | None = None) -> Processes:
    """The processes to share an encoding with.

    None, in a script that set up its own process group: it may well be calling from one process alone.
    """
    foreign = is_launched() and torch.distributed.is_initialized() and not _group_is_ours
    return ALONE if foreign else launched(device)


def _leave() -> None:
    _patient_group.cache_clear()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
