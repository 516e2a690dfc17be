"""Watch a forward pass, to learn which modules run, in what order and on what shapes."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from calibrant.models.running.batching import Batch
from calibrant.models.running.network import Network


@dataclass(frozen=True)
class Site:
    """A tensor in the forward pass: the input or the output of a module's call number `call`, from 0."""

    path: str
    module: nn.Module
    call: int
    is_input: bool
    shape: tuple[int, ...]
    row_axis: int | None
    """The axis with an entry for each row, if there is one."""


def first_tensor(value: Any) -> Tensor | None:
    """The state among a module's arguments or results."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return next((found for item in value if (found := first_tensor(item)) is not None), None)
    return None


def trace(network: Network, two: Batch, three: Batch) -> list[Site]:
    """Every site, in the order reached. The batches repeat one row, so only their row axes differ."""
    larger = _shapes(network, three)
    modules = dict(network.module.named_modules())
    sites = []
    for (path, call, is_input), shape in _shapes(network, two).items():
        sizes = zip(shape, larger.get((path, call, is_input), ()), strict=False)
        row_axis = next((axis for axis, pair in enumerate(sizes) if pair == (2, 3)), None)
        sites.append(Site(path, modules[path], call, is_input, shape, row_axis))
    return sites


def _shapes(network: Network, batch: Batch) -> dict[tuple[str, int, bool], tuple[int, ...]]:
    shapes = {}
    calls: Counter[tuple[str, bool]] = Counter()

    def note(path: str, is_input: bool, _: nn.Module, args: Any, other: Any) -> None:
        state = first_tensor((args, other) if is_input else other)
        if state is not None and state.is_floating_point():
            shape = (state.size(0), *state[0].shape) if state.is_nested else tuple(state.shape)
            shapes[path, calls[path, is_input], is_input] = shape
        calls[path, is_input] += 1

    with ExitStack() as hooks:
        for path, module in network.module.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(note, path, True), with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(partial(note, path, False)))
        network.logits(batch)
    return shapes
