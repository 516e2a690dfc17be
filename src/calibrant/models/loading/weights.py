"""Devices, precisions, fingerprints, and a private copy of a module that shares its weights."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from calibrant.core.errors import InputError
from calibrant.core.settings import check_choice
from calibrant.models.inputs import hash_tensors

OWN = "auto"
"""As a `dtype`, the precision that the model comes in."""
DTYPES = ("float32", "float64", "bfloat16", "float16", OWN)
_HALVES = (torch.float16, torch.bfloat16)
_HOLDS_MODULES = (nn.Module, list, tuple, dict, set, MethodType, partial)


def parse_device(name: str | torch.device) -> torch.device:
    """The device that the user asked for, if this machine has it."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"Unknown device {name!r}. Choose cpu, cuda, cuda:N or mps.") from error
    if device.type == "cpu":
        return torch.device("cpu")
    backend = getattr(torch, device.type, None)
    if not (hasattr(backend, "device_count") and (device.index or 0) < backend.device_count()):  # type: ignore[union-attr]
        raise InputError(
            f"The device {name} is not available on this machine. Use cpu, or leave the device out."
        )
    return device


def choose_device(module: nn.Module, asked: torch.device | None) -> torch.device:
    """The device asked for; else the accelerator that the module is on; else CUDA, MPS or the CPU."""
    double = float_type(module) == torch.float64
    if is_placed(module):
        own = next(module.parameters()).device
        if asked is not None and (asked.type != own.type or asked.index not in (None, own.index)):
            raise InputError(
                f"The model is quantised or has a device_map, so it cannot be moved from {own} to {asked}. "
                "Leave the device out, or load the model there."
            )
        return own
    if asked is not None:
        if asked.type == "mps" and double:
            raise InputError("MPS cannot run a float64 model. Use cpu, or convert the model to float32.")
        return asked
    for parameter in module.parameters():
        if parameter.device.type != "cpu":
            return parameter.device
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() and not double else "cpu")


def is_packed(weight: Tensor) -> bool:
    """Whether it is quantised as bitsandbytes does it: its class and attributes say what its bytes mean."""
    own_class = isinstance(weight, nn.Parameter) and type(weight) is not nn.Parameter
    return own_class and (hasattr(weight, "quant_state") or not weight.is_floating_point())


def is_quantised(module: nn.Module) -> bool:
    flagged = any(vars(part).get("is_quantized") for part in module.modules())
    return flagged or any(map(is_packed, module.parameters()))


def is_placed(module: nn.Module) -> bool:
    """Whether its weights must stay where they are. The hooks of a `device_map` send inputs to fixed devices."""
    hooked = any(hasattr(part, "_hf_hook") for part in module.modules())
    return hooked or len({p.device for p in module.parameters()}) > 1 or is_quantised(module)


@dataclass(frozen=True)
class Placement:
    """`module` is in the precision to run in. `dtype` names it for a predictor, unless an accelerator chose it."""

    module: nn.Module
    device: torch.device
    dtype: str | None


def check_dtype(dtype: str | None) -> None:
    if dtype is not None:
        check_choice("dtype", dtype, DTYPES)


def place(
    module: nn.Module, device: torch.device | None, dtype: str | None, *, from_files: bool
) -> Placement:
    """Most CPUs are many times slower in half precision, so there a checkpoint runs in float32 unless asked."""
    if dtype not in (None, OWN):
        module = _converted(module, getattr(torch, str(dtype)))
    chosen = choose_device(module, device)
    if dtype is None and chosen.type != "cpu":
        return Placement(module, chosen, None)
    if dtype is None and from_files and float_type(module) in _HALVES and not is_quantised(module):
        module = _converted(module, torch.float32)
    return Placement(module, chosen, str(float_type(module)).removeprefix("torch."))


def _converted(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A copy, so that the fingerprint and what is saved stay those of the original."""
    if float_type(module) == dtype:
        return module
    if is_quantised(module):
        raise InputError(f"The model is quantised, and runs only in {float_type(module)}. Leave --dtype out.")
    # What transformers too keeps in float32: rotary frequencies, and the layers that a model names.
    kept = {"inv_freq", "original_inv_freq", *(getattr(module, "_keep_in_fp32_modules_strict", None) or ())}
    if dtype == torch.float16:
        kept.update(getattr(module, "_keep_in_fp32_modules", None) or ())
    converted = private_copy(module)
    for name, tensor in chain(converted.named_parameters(), converted.named_buffers()):
        if tensor.is_floating_point():
            wide = any(f".{part}." in f".{name}." for part in kept)
            tensor.data = tensor.data.to(torch.promote_types(dtype, torch.float32) if wide else dtype)
    return converted


def float_type(module: nn.Module) -> torch.dtype:
    """The precision that the module takes its inputs in."""
    return next(
        (p.dtype for p in module.parameters() if p.is_floating_point() and not is_packed(p)), torch.float32
    )


def fingerprint(module: nn.Module) -> str:
    """SHA-256 of the state's shapes and values, in order.

    Names are left out, because libraries rename them between versions. Half-precision values count as the
    float32 numbers that they equal.
    """
    return hash_tensors(map(widened, _state(module)))


def widened(tensor: Tensor) -> Tensor:
    """In float32, if it is in half precision."""
    return tensor.float() if tensor.dtype in _HALVES else tensor


def share_equal(module: nn.Module, other: nn.Module) -> None:
    """Let each weight of `module` use the memory of an equal one in `other`, with or without an adapter."""
    theirs = {name.replace(".base_layer.", "."): weight for name, weight in other.named_parameters()}
    for name, weight in module.named_parameters():
        twin = theirs.get(name.replace(".base_layer.", "."))
        if twin is None or is_packed(weight) or (twin.dtype, twin.device) != (weight.dtype, weight.device):
            continue
        if torch.equal(twin, weight):
            weight.data = twin.data


def edit_count(module: nn.Module) -> int:
    """A number that grows when a weight is changed in place, as by an optimiser."""
    return sum(p._version for p in module.parameters() if not p.is_inference())


def private_copy(module: nn.Module, device: torch.device | None = None) -> nn.Module:
    """A copy in eval mode whose flags, hooks, buffers and config are its own.

    Weights that are on `device` already share their memory with the original, so the copy is nearly free.
    Without a device, or if the module `is_placed`, all of them stay where they are.
    """
    device = None if is_placed(module) else device
    if isinstance(module, torch.jit.ScriptModule):
        with torch.no_grad():
            return copy.deepcopy(module).to(device).eval()
    memo: dict[int, Any] = {}
    for part in module.modules():
        rewrites_weights = getattr(part, "max_norm", None) is not None  # as nn.Embedding may, in forward
        for weight in part.parameters(recurse=False):
            if is_packed(weight):
                memo[id(weight)] = weight
            elif rewrites_weights or id(weight) not in memo:
                moved = weight.detach().to(device, copy=rewrites_weights)
                memo[id(weight)] = nn.Parameter(moved, requires_grad=False)
        for name, value in [*part.named_buffers(recurse=False), *vars(part).items()]:
            if isinstance(value, Tensor):
                memo.setdefault(id(value), value.detach().to(device, copy=True))
            elif not isinstance(value, _HOLDS_MODULES) and not _is_config(name, value):
                memo[id(value)] = value  # a logger, a lock or a trainer need not be copyable
    return copy.deepcopy(module, memo).eval()


def _is_config(name: str, value: object) -> bool:
    return name.endswith("config") and type(value).__name__.endswith("Config")


def _state(module: nn.Module) -> Iterator[Tensor]:
    for value in module.state_dict().values():
        for tensor in value if isinstance(value, tuple) else (value,):
            if isinstance(tensor, Tensor):
                yield tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
