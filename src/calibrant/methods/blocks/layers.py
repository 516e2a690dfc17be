"""A model's linear layers, each read as one (outputs, inputs) matrix, and the blocks that they form."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from calibrant.core.errors import NotApplicable
from calibrant.models.adapters.lora import adapter_layers


@dataclass(frozen=True, eq=False)
class Layer:
    """`module` is an nn.Linear, GPT-2's Conv1D, or the PEFT layer that wraps one of them."""

    index: int
    name: str
    module: nn.Module

    @property
    def base(self) -> nn.Module:
        return _base(self.module)

    @property
    def transposed(self) -> bool:
        """Whether the weight is stored as (inputs, outputs)."""
        return not isinstance(self.base, nn.Linear)

    @cached_property
    def stored(self) -> Tensor:
        """The base weight as (outputs, inputs). It shares the user's memory: never write to it."""
        weight = self.base.weight
        assert isinstance(weight, Tensor)
        return weight.T if self.transposed else weight

    @property
    def dtype(self) -> torch.dtype:
        """Variances are kept in float32 or better."""
        return torch.promote_types(self.stored.dtype, torch.float32)

    @property
    def bias(self) -> Tensor | None:
        bias = self.base.bias
        return bias.to(self.dtype) if isinstance(bias, Tensor) else None

    @cached_property
    def offset(self) -> Tensor | None:
        """The bias, with any that an adapter adds."""
        if self.module is self.base:
            return self.bias
        zeros = self.stored.new_zeros(1, self.stored.shape[1])
        return type(self.module).forward(self.module, zeros)[0].to(self.dtype)

    def matrix(self, outputs: Tensor | slice = slice(None)) -> Tensor:
        """These rows of the weight, with any adapter merged in. It may share the user's memory."""
        matrix = self.stored[outputs].to(self.dtype)
        if self.module is self.base:
            return matrix
        (adapter,) = adapter_layers(self.module)
        return torch.addmm(matrix, adapter.b[outputs].to(matrix), adapter.a.to(matrix), alpha=adapter.scale)


def _base(module: nn.Module) -> nn.Module:
    return getattr(module, "base_layer", module)


def _is_plain(module: nn.Module) -> bool:
    """A subclass with a forward of its own may compute anything, so its operations are followed one by one."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return type(module).forward is nn.Linear.forward or type(module) is conv1d


def _is_adapted(module: nn.Module) -> bool:
    if module is _base(module) or not _is_plain(_base(module)):
        return False
    try:
        return len(adapter_layers(module)) == 1
    except NotApplicable:
        return False


def _peft_parts(module: nn.Module) -> list[nn.Module]:
    """What PEFT keeps beside the layer in use. It need not be there when the model is next opened."""
    if isinstance(copies := getattr(module, "modules_to_save", None), nn.ModuleDict):
        active = [copies[name] for name in getattr(module, "active_adapters", ()) if name in copies]
        every = module.get_submodule("original_module"), *copies.values()
        return [part for part in every if active and part not in active]
    base = _base(module)
    return [] if module is base else [part for part in module.children() if part is not base]


def linear_layers(model: nn.Module) -> list[Layer]:
    """In the order of `named_modules`. An adapter's own matrices belong to the layer that it adapts."""
    found: list[Layer] = []
    owned: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise NotApplicable(
                f"{name or 'The model'} is TorchScript, whose layers cannot be followed. Give the Python module."
            )
        if module not in owned and (_is_plain(module) or _is_adapted(module)):
            found.append(Layer(len(found), name, module))
            owned.update(module.modules())
        owned.update(inner for part in _peft_parts(module) for inner in part.modules())
    return found


def block_starts(model: nn.Module, order: Sequence[Layer]) -> list[int]:
    """Where each block begins among these layers, which are in the order that they run.

    Blocks are the members of the outermost list of like modules, and what follows them is the head. Without
    such a list every layer but the last is a block. The head's start comes last.
    """
    blocks = [_block_of(model, layer.name) for layer in order]
    inside = [place for place, block in enumerate(blocks) if block is not None]
    if not inside:
        return list(range(len(order)))
    starts = [place for place in inside if place == 0 or blocks[place] != blocks[place - 1]]
    return [*starts, min(inside[-1] + 1, len(order) - 1)]


def _block_of(model: nn.Module, name: str) -> nn.Module | None:
    parent = model
    for step in name.split(".")[:-1]:
        child = parent.get_submodule(step)
        alike = sum(type(other) is type(child) for other in parent.children())
        if isinstance(parent, nn.ModuleList) or (isinstance(parent, nn.Sequential) and alike > 1):
            return child
        parent = child
    return None
