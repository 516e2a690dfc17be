"""The pooled states of a large split, kept in a nameless file so that memory holds only the layer in use."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from calibrant.core.cache import cache_folder

MOST_BYTES_IN_MEMORY = 2**29


class _File:
    """The system removes it when the last reader has gone, or the process is killed."""

    def __init__(self, size: int) -> None:
        # In the cache, as the system's temporary folder may be memory.
        self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        # Claim the space now: a disk that filled up under a mapped file would kill the process.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), 0, size)
        else:
            self._file.writelines(bytes(2**20) for _ in range(0, size, 2**20))
            self._file.flush()

    def mapped(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0)


@dataclass(frozen=True, eq=False)
class Spilled(Mapping[str, Tensor]):
    """Each lookup maps a layer anew, and its pages leave with the tensor. `chosen` picks some of the rows."""

    file: _File
    widths: Mapping[str, int]
    rows: int
    dtype: torch.dtype
    chosen: Tensor | None = None

    def __getitem__(self, name: str) -> Tensor:
        starts = dict(zip(self.widths, accumulate(self.widths.values(), initial=0), strict=False))
        offset, count = self.rows * starts[name] * self.dtype.itemsize, self.rows * self.widths[name]
        states = torch.frombuffer(self.file.mapped(), dtype=self.dtype, count=count, offset=offset)
        return states.view(self.rows, -1)[slice(None) if self.chosen is None else self.chosen]

    def __contains__(self, name: object) -> bool:
        return name in self.widths

    def __iter__(self) -> Iterator[str]:
        return iter(self.widths)

    def __len__(self) -> int:
        return len(self.widths)

    def take(self, rows: Tensor | slice) -> Mapping[str, Tensor]:
        """In memory, if they are few."""
        part = replace(self, chosen=(torch.arange(self.rows) if self.chosen is None else self.chosen)[rows])
        assert part.chosen is not None
        return (
            dict(part) if _size(self.widths, len(part.chosen), self.dtype) <= MOST_BYTES_IN_MEMORY else part
        )


def empty_states(widths: Mapping[str, int], rows: int, dtype: torch.dtype) -> Mapping[str, Tensor]:
    """A (rows, width) tensor to fill for each name. Large ones go to disk, unless it has no room."""
    if (size := _size(widths, rows, dtype)) > MOST_BYTES_IN_MEMORY:
        with suppress(OSError):
            return Spilled(_File(size), widths, rows, dtype)
    return {name: torch.empty(rows, width, dtype=dtype) for name, width in widths.items()}


def take_states(states: Mapping[str, Tensor], rows: Tensor | slice) -> Mapping[str, Tensor]:
    return (
        states.take(rows)
        if isinstance(states, Spilled)
        else {name: part[rows] for name, part in states.items()}
    )


def _size(widths: Mapping[str, int], rows: int, dtype: torch.dtype) -> int:
    return rows * sum(widths.values()) * dtype.itemsize
