"""Where a run computes, and in what precision."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from calibrant.core.errors import InputError
from calibrant.core.settings import check_choice
from calibrant.models.processes import Processes, launched
from calibrant.models.weights import choose_device, parse_device

PRECISIONS = ("auto", "float32", "bf16")


@dataclass(frozen=True)
class Machine:
    device: torch.device
    precision: str
    processes: Processes

    def autocast(self) -> AbstractContextManager[Any]:
        """Weights and the optimiser stay in float32. bf16 has its range, so the loss needs no scaling."""
        return torch.autocast(self.device.type, torch.bfloat16) if self.precision == "bf16" else nullcontext()

    def describe(self) -> dict[str, Any]:
        return {"device": self.device.type, "precision": self.precision, "processes": self.processes.count}


def find_machine(device: str | None = None, precision: str = "auto") -> Machine:
    """`auto` is bf16 on a GPU that has it in hardware, and float32 elsewhere."""
    check_choice("precision", precision, PRECISIONS)
    asked = None if device is None else parse_device(device)
    processes = launched(device)
    chosen = processes.device or choose_device(nn.Identity(), asked)
    fast = chosen.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and chosen.type == "cuda" and not fast:
        raise InputError("This GPU has no bf16 arithmetic. Use --precision float32.")
    if precision == "auto":
        precision = "bf16" if fast else "float32"
    return Machine(chosen, precision, processes)
