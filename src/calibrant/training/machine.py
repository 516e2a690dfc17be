"""Where a run computes, and in what precision."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from calibrant.core.errors import InputError
from calibrant.core.settings import check_choice
from calibrant.models.loading.weights import choose_device, parse_device
from calibrant.models.running.batching import ACCELERATOR_TOKENS, CPU_TOKENS, TokenRows
from calibrant.models.running.processes import Processes, launched

_PRECISIONS = ("auto", "float32", "bf16")


@dataclass(frozen=True)
class Machine:
    device: torch.device
    precision: str
    processes: Processes

    def autocast(self) -> AbstractContextManager[Any]:
        """Weights and the optimiser stay in float32. bf16 has its range, so the loss needs no scaling."""
        return torch.autocast(self.device.type, torch.bfloat16) if self.precision == "bf16" else nullcontext()

    def share_of(self, rows: TokenRows) -> list[list[int]]:
        """The batches that this process runs, in a pass without gradients."""
        plan = list(rows.plan(CPU_TOKENS if self.device.type == "cpu" else ACCELERATOR_TOKENS))
        return plan[self.processes.rank :: self.processes.count]

    def describe(self) -> dict[str, Any]:
        return {"device": self.device.type, "precision": self.precision, "processes": self.processes.count}


def find_machine(device: str | None = None, precision: str = "auto") -> Machine:
    """`auto` is bf16 on a GPU that has it in hardware, and float32 elsewhere."""
    check_choice("precision", precision, _PRECISIONS)
    asked = None if device is None else parse_device(device)
    processes = launched(device)
    chosen = processes.device or choose_device(nn.Identity(), asked)
    fast = chosen.type == "cuda" and torch.cuda.get_device_capability(chosen)[0] >= 8
    if precision == "bf16" and chosen.type == "cuda" and not fast:
        raise InputError("This GPU has no bf16 arithmetic. Use --precision float32.")
    if precision == "auto":
        precision = "bf16" if fast else "float32"
    return Machine(chosen, precision, processes)
