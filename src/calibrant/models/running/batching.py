"""Group rows of like length into batches under a budget."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from calibrant.models.inputs import MASK, TensorInputs

# A CPU gains nothing from larger batches. An accelerator needs them to be kept busy.
CPU_TOKENS = 2048
ACCELERATOR_TOKENS = 16384
_FLOATS_PER_TOKEN = 512  # how the values of an image or a feature vector count against the budget


@dataclass(frozen=True)
class Batch:
    """The model's arguments for some rows, named as in `TensorInputs`."""

    tensors: Mapping[str, Tensor]

    def __len__(self) -> int:
        return self.rows

    @property
    def rows(self) -> int:
        """Unlike `len`, this stays a symbol in a graph that is being exported."""
        return next(iter(self.tensors.values())).shape[0]

    @property
    def mask(self) -> Tensor | None:
        """(rows, tokens), nonzero at real tokens."""
        mask = self.tensors.get(MASK)
        return mask if mask is not None and mask.ndim == 2 else None

    def take(self, rows: Sequence[int]) -> "Batch":
        return Batch({name: tensor[list(rows)] for name, tensor in self.tensors.items()})

    def to(self, device: torch.device, dtype: torch.dtype) -> "Batch":
        """A copy on the device, with floats in the model's precision. The model may overwrite it."""
        return Batch(
            {
                name: tensor.to(dtype if tensor.is_floating_point() else tensor.dtype).to(device, copy=True)
                for name, tensor in self.tensors.items()
            }
        )


class Batchable(Protocol):
    """Rows that are ready to be batched."""

    @property
    def truncated(self) -> int: ...

    def plan(self, budget: int) -> Iterator[list[int]]:
        """Every row's index once, in batches of at most `budget` tokens, or of one row."""

    def batch(self, rows: Sequence[int]) -> Batch: ...


@dataclass(frozen=True)
class TokenRows:
    """Unpadded token sequences. Batches are padded on the right, which leaves every position id as it is.

    With `pad` false, only rows of one length share a batch, and the same holds for rows longer than
    `most_padded`. `left` is for a model that needs its padding there.
    """

    columns: Mapping[str, Sequence[Sequence[int] | np.ndarray]]
    pad_id: int
    pad: bool = True
    truncated: int = 0
    most_padded: int = sys.maxsize
    left: bool = False

    def plan(self, budget: int) -> Iterator[list[int]]:
        lengths = [len(ids) for ids in self.columns["input_ids"]]
        # Longest first: if memory is too small, the run fails at once.
        order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
        runs: list[list[int]] = []
        longest = 0
        for length, alike in groupby(order, lengths.__getitem__):
            # Rows are padded only to fill a batch that would be too small to run well.
            may_pad = self.pad and longest <= self.most_padded and length >= longest * 3 // 4
            if not (may_pad and runs and len(runs[-1]) * longest < budget // 4):
                runs.append([])
                longest = length
            runs[-1] += alike
        for run in runs:
            batches = -(-len(run) // max(1, budget // lengths[run[0]]))
            yield from (part.tolist() for part in np.array_split(run, batches))

    def batch(self, rows: Sequence[int], extra_padding: int = 0) -> Batch:
        lengths = np.array([len(self.columns["input_ids"][row]) for row in rows])
        real = np.arange(lengths.max() + extra_padding) < lengths[:, None]
        real = real[:, ::-1].copy() if self.left else real
        arrays = {MASK: real.astype(np.int64)}
        for name, column in self.columns.items():
            arrays[name] = np.full(real.shape, self.pad_id if name == "input_ids" else 0, dtype=np.int64)
            arrays[name][real] = np.concatenate([column[row] for row in rows])
        return Batch({name: torch.from_numpy(array) for name, array in arrays.items()})


@dataclass(frozen=True)
class ShapedRows:
    """Tensors that the model gets exactly as they were given, so only rows of one shape share a batch."""

    inputs: TensorInputs
    truncated: int = 0

    def plan(self, budget: int) -> Iterator[list[int]]:
        ragged = [column for column in self.inputs.columns.values() if isinstance(column, list)]
        groups: dict[tuple[torch.Size, ...], list[int]] = {}
        for row in range(len(self.inputs)):
            groups.setdefault(tuple(column[row].shape for column in ragged), []).append(row)
        for rows in groups.values():
            size = max(1, budget // max(_tokens(column[rows[0]]) for column in self.inputs.columns.values()))
            yield from (rows[start : start + size] for start in range(0, len(rows), size))

    def batch(self, rows: Sequence[int]) -> Batch:
        columns = self.inputs.take(list(rows)).columns
        return Batch({name: torch.stack(c) if isinstance(c, list) else c for name, c in columns.items()})


def _tokens(row: Tensor) -> int:
    """Roughly what a row costs: its ids, the steps of its sequence, or its share of values."""
    if row.ndim == 1 and not row.is_floating_point():
        return max(1, len(row))
    return max(1, len(row) if row.ndim == 2 else 0, row.numel() // _FLOATS_PER_TOKEN)
