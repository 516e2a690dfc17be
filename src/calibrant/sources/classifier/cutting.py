"""Prove on a few rows that a source's pass can be cut."""

from collections.abc import Mapping

import torch
from torch import Tensor

from calibrant.core.encoded import Inputs
from calibrant.core.errors import InputError, NotApplicable
from calibrant.core.exits import Gate, Gated
from calibrant.data import Rows
from calibrant.sources.base import Run, Source
from calibrant.sources.rows import Split

_ROWS = 4


class _EveryOther(Gate):
    """The even rows leave halfway, so that the others go on in another batch."""

    def __init__(self, layers: tuple[str, ...]) -> None:
        self._layers, self.middle = layers, layers[len(layers) // 2]

    @property
    def layers(self) -> tuple[str, ...]:
        return self._layers

    def leaves(self, layer: str, rows: Tensor, states: Tensor) -> Tensor:
        return (rows % 2 == 0) & (layer == self.middle)


def check_cut(source: Source, sample: Inputs, depths: Mapping[str, int], blocks: int) -> None:
    model, gate = source.models[0], _EveryOther(tuple(name for name in depths if depths[name] < blocks))
    split = Split("val", Rows(), sample.take([row % len(sample) for row in range(_ROWS)]))
    whole = source.encode(split, Run(layers=list(depths), cache=False))[0]
    differs = NotApplicable(f"{model.name} gives other results when its pass is cut between two blocks.")
    try:
        cut = source.encode(split, Run(layers=list(depths), cache=False, watcher=gate))[0]  # type: ignore[arg-type]
    except (InputError, AttributeError) as error:
        raise differs from error
    if not isinstance(cut.layers, Gated) or len(cut) != _ROWS:
        raise NotApplicable(f"{model.name} is not run once for each row.")
    pairs = [(cut.logits, whole.logits, blocks)]
    pairs += [(cut.layers[name], whole.layers[name], depth) for name, depth in depths.items()]
    for mine, own, depth in pairs:
        reached = (torch.arange(_ROWS) % 2 == 1) | (depth <= depths[gate.middle])
        if own.numel() and not model.agree(mine[reached], own[reached]):
            raise differs
