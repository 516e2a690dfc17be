"""The processes that `accelerate launch` or `torchrun` started, or the only one."""

import atexit
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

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
            values = values.to(self.device, copy=True)
            torch.distributed.all_reduce(values)
        return values.cpu()

    def gather(self, work: Callable[[], T]) -> list[T]:
        """What `work` returns in each process, by rank. Bad input that one of them meets stops them all."""
        if self.count == 1:
            return [work()]
        from accelerate.utils import gather_object

        outcome: T | InputError
        try:
            outcome = work()
        except InputError as error:
            outcome = error
        outcomes: list[T] = gather_object([outcome])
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
    from accelerate import PartialState

    if not torch.distributed.is_initialized():
        _group_is_ours = True
        atexit.register(_leave)
    cpu = device == "cpu" or not torch.cuda.is_available()
    # Accelerate would take MPI if torch was built with it, and each process would then find itself alone.
    state = PartialState(cpu=cpu, backend="gloo" if cpu else None, timeout=_PATIENCE)
    own = torch.device("cpu") if state.device.type == "cpu" else state.device
    return Processes(state.process_index, state.num_processes, own)


def sharing(device: str | None = None) -> Processes:
    """The processes to share an encoding with.

    None, in a script that set up its own process group: it may well be calling from one process alone.
    """
    foreign = is_launched() and torch.distributed.is_initialized() and not _group_is_ours
    return ALONE if foreign else launched(device)


def _leave() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
