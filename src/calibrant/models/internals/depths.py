"""Find a model's blocks, and pool the state at each depth while the model runs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from calibrant.core.errors import InputError, unknown_name
from calibrant.models.internals.trace import Site, first_tensor
from calibrant.models.running.batching import Batch
from calibrant.models.running.network import Network

MAX_DEPTHS = 13
_MAX_WIDTH = 8192  # wider than this, an MLP's input is a flattened image
_INPUT = ":input"
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_WEIGHTED = (nn.Linear, nn.RNNBase, nn.Embedding, nn.EmbeddingBag, *_CONVOLUTIONS)


@dataclass(frozen=True)
class Tap:
    """A site whose state is averaged over all axes but the rows and `channel_axis`.

    With `overhangs`, the state goes on beyond the batch's tokens, with padding of the model's own.
    """

    site: Site
    channel_axis: int
    overhangs: bool = False

    @property
    def width(self) -> int:
        return self.site.shape[self.channel_axis]

    def pool(self, state: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        """(rows, width), in memory of its own: an in-place activation may overwrite `state` next."""
        if state.is_nested:
            return torch.stack([row.to(dtype).mean(0) for row in state.unbind()])
        assert self.site.row_axis is not None
        if (self.site.row_axis, self.channel_axis, state.dtype) != (0, state.ndim - 1, dtype):
            state = state.movedim((self.site.row_axis, self.channel_axis), (0, -1)).to(dtype)
        if state.ndim == 2:
            return state.clone()
        if state.ndim == 3 and weights is not None and self.overhangs:
            state = state[:, : weights.shape[2]]
        if state.ndim == 3 and weights is not None and weights.shape[2] == state.shape[1]:
            return torch.bmm(weights.to(state.device), state)[:, 0]
        return state.mean(tuple(range(1, state.ndim - 1)))


class Depths:
    """The states that can be pooled, by name. `default` lists those that are kept unless others are named."""

    def __init__(self, network: Network, sites: list[Site]) -> None:
        self._model, self._sites = network.name, sites
        self._overhangs = network.family.pads_itself and network.edition > 1
        usable = [site for site in sites if site.path and site.row_axis is not None and len(site.shape) > 1]
        self._named = {_name(site): site for site in usable}  # of a module's calls, the last
        found = _transformer_blocks(network.module, usable) if network.pretrained else {}
        self._named |= found
        names = list(found) or self._in_order(
            [_name(site) for site in _blocks(usable) or _hidden_layers(sites)]
        )
        if len(names) > MAX_DEPTHS:
            names = [names[round(i * (len(names) - 1) / (MAX_DEPTHS - 1))] for i in range(MAX_DEPTHS)]
        self.default = tuple(names)
        self._taps: dict[tuple[str, ...], dict[str, Tap]] = {}

    def taps(self, names: Sequence[str]) -> dict[str, Tap]:
        """Lowest first."""
        if (key := tuple(names)) not in self._taps:
            self._taps[key] = self._find_taps(key)
        return dict(self._taps[key])

    def _find_taps(self, names: Sequence[str]) -> dict[str, Tap]:
        for name in names:
            if name in self._named:
                continue
            if any(site.path == name for site in self._sites):
                raise InputError(
                    f"The layer {name!r} of {self._model} has no state for each row. Name another."
                )
            choices = dict.fromkeys(
                [*self.default, *(key for key in self._named if not key.endswith(_INPUT))]
            )
            raise unknown_name("layer", name, choices)
        return {name: self._tap(self._named[name]) for name in self._in_order(names)}

    def _in_order(self, names: Sequence[str]) -> list[str]:
        return sorted(set(names), key=lambda name: (self._sites.index(self._named[name]), name))

    def _tap(self, site: Site) -> Tap:
        """Channels come first after a convolution, and last after anything else."""
        before = self._sites[: self._sites.index(site) + 1]
        maker = next(
            (s for s in reversed(before) if isinstance(s.module, _WEIGHTED) and not s.is_input), None
        )
        rank = len(site.shape)
        if maker is not None and isinstance(maker.module, _CONVOLUTIONS):
            channels_first = rank == len(maker.shape) and (rank > 3 or site.shape[1] == maker.shape[1])
        else:
            channels_first = rank > 3 and (maker is None or maker.shape[-1] != site.shape[-1])
        axes = [axis for axis in range(rank) if axis != site.row_axis]
        return Tap(site, axes[0] if channels_first else axes[-1], self._overhangs)


@contextmanager
def pooling(
    taps: Mapping[str, Tap],
    batch: Batch,
    dtype: torch.dtype,
    then: Callable[[str, Tensor], None] | None = None,
) -> Iterator[dict[str, Tensor]]:
    """A dict that the next forward pass fills with the pooled states of a placed batch. `then` gets each at once."""
    states: dict[str, Tensor] = {}
    calls: Counter[str] = Counter()
    weights = None
    if taps and batch.mask is not None:
        real = (batch.mask != 0).to(dtype)
        weights = (real / real.sum(1, keepdim=True).clamp_min(1))[:, None]

    def keep(name: str, _: nn.Module, args: Any, other: Any) -> None:
        tap = taps[name]
        if calls[name] <= tap.site.call:
            state = first_tensor((args, other) if tap.site.is_input else other)
            assert state is not None
            states[name] = tap.pool(state, weights, dtype)
        if then is not None and calls[name] == tap.site.call:
            then(name, states[name])
        calls[name] += 1

    with ExitStack() as hooks:
        for name, tap in taps.items():
            module, hook = tap.site.module, partial(keep, name)
            if tap.site.is_input:
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            else:
                hooks.enter_context(module.register_forward_hook(hook))
        yield states


def _name(site: Site) -> str:
    return site.path + _INPUT * site.is_input


def _transformer_blocks(model: Any, sites: list[Site]) -> dict[str, Site]:
    """The list whose members run once for each of the config's hidden layers. ALBERT repeats one member."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for container in model.modules():
        if isinstance(container, nn.ModuleList):
            members = set(container)
            calls = [site for site in sites if site.module in members]
            outputs = [site for site in calls if not site.is_input]
            if len(outputs) == depth and calls[0].is_input:
                return {"embeddings": calls[0]} | {str(n): site for n, site in enumerate(outputs, 1)}
    return {}


def _blocks(sites: list[Site]) -> list[Site]:
    """The most numerous like children of a list and its sibling lists, such as a ResNet's stages."""
    outputs = {site.path: site for site in sites if not site.is_input}
    families: dict[tuple[type, str], list[Site]] = {}
    for path, site in outputs.items():
        parent, _, index = path.rpartition(".")
        composite = any(site.module.children()) and any(True for _ in site.module.parameters())
        if composite and (
            index.isdigit() or isinstance(getattr(outputs.get(parent), "module", None), nn.Sequential)
        ):
            scope = parent if type(site.module) is nn.Sequential else str(path.count("."))
            families.setdefault((type(site.module), scope), []).append(site)
    # Lists inside a block, such as its attention heads, are parts of that block.
    repeated = [family for family in families.values() if len(family) > 1]
    roots = tuple(
        f"{site.path}." for family in repeated for site in family if type(site.module) is not nn.Sequential
    )
    return max((family for family in repeated if not family[0].path.startswith(roots)), key=len, default=[])


def _hidden_layers(sites: list[Site]) -> list[Site]:
    """Between each two weighted layers: the activation's output, or failing that the second layer's input."""
    calls = Counter(site.path for site in sites if not site.is_input)
    ends = [i for i, site in enumerate(sites) if isinstance(site.module, _WEIGHTED) and not site.is_input]
    found = []
    for start, end in pairwise(ends):
        between = sites[start + 1 : end]
        options = [s for s in between if _is_activation(s.module) and not s.is_input]
        options += [s for s in between if s.module is sites[end].module and s.shape[-1] <= _MAX_WIDTH]
        found += [s for s in options if calls[s.path] == 1 and s.row_axis is not None and len(s.shape) > 1][
            :1
        ]
    return found


def _is_activation(module: nn.Module) -> bool:
    return type(module).__module__ == nn.ReLU.__module__ and not isinstance(module, nn.MultiheadAttention)
