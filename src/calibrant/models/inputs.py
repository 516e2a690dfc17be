"""Rows as a model takes them: texts or tensors."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from calibrant.core.errors import InputError

MASK = "attention_mask"

Column = Tensor | list[Tensor]
"""One input of the model, for all rows: a list if the rows differ in shape."""


@dataclass(frozen=True)
class TextInputs:
    """Texts, with the second text of each row in `pairs` for a model that reads two."""

    texts: list[str]
    pairs: list[str] | None = None

    def __post_init__(self) -> None:
        if self.pairs is not None and len(self.pairs) != len(self.texts):
            raise InputError(
                f"There are {len(self.texts):,} texts but {len(self.pairs):,} second texts. Pair them up."
            )
        for column in (self.texts, self.pairs or []):
            for row, text in enumerate(column):
                if not isinstance(text, str):
                    raise InputError(f"Row {row + 1} is {text!r}, not a text. Give a string for each row.")

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, rows: Sequence[int]) -> "TextInputs":
        pairs = None if self.pairs is None else [self.pairs[row] for row in rows]
        return TextInputs([self.texts[row] for row in rows], pairs)

    def ids(self) -> list[str]:
        rows = self.texts if self.pairs is None else zip(self.texts, self.pairs, strict=True)
        return [hashlib.sha256(json.dumps(row).encode()).hexdigest()[:32] for row in rows]

    def digest(self) -> str:
        """A hash of exactly these rows, in this order."""
        return hashlib.sha256(json.dumps([self.texts, self.pairs]).encode()).hexdigest()


@dataclass(frozen=True)
class TensorInputs:
    """CPU tensors, by keyword of the model's `forward`, or under "0", "1"... if they are positional."""

    columns: Mapping[str, Column]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def take(self, rows: Sequence[int]) -> "TensorInputs":
        return TensorInputs({name: _take(column, rows) for name, column in self.columns.items()})

    def unpadded(self, row: int) -> dict[str, Tensor]:
        """One row, without the tokens that its attention mask hides at either end."""
        values = {name: column[row] for name, column in self.columns.items()}
        mask = values.get(MASK)
        if mask is None or mask.ndim != 1:
            return values
        real = mask.nonzero()[:, 0]
        span = slice(int(real[0]), int(real[-1]) + 1) if len(real) else slice(0)
        return {
            name: value[span] if value.shape[:1] == mask.shape else value for name, value in values.items()
        }

    def ids(self) -> list[str]:
        """Padding is no part of a row's content."""
        column, *others = self.columns.values()
        if not others and isinstance(column, Tensor) and column.numel() and MASK not in self.columns:
            # The same hashes as below, without several tensor operations for each row.
            header = _header(column[0])
            return [
                hashlib.sha256(header + row.data).hexdigest()[:32]
                for row in _bytes(column).reshape(len(self), -1)
            ]
        return [hash_tensors(_sorted(self.unpadded(row)))[:32] for row in range(len(self))]

    def digest(self) -> str:
        """A hash of exactly these rows, in this order."""
        hashes = {
            name: hash_tensors([column] if isinstance(column, Tensor) else column)
            for name, column in self.columns.items()
        }
        return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """SHA-256 of the types, shapes and values."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(_header(tensor))
        if tensor.numel():
            digest.update(_bytes(tensor).data)
    return digest.hexdigest()


def _header(tensor: Tensor) -> bytes:
    return f"{tensor.dtype}{tuple(tensor.shape)}".encode()


def _bytes(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def _sorted(values: Mapping[str, Tensor]) -> list[Tensor]:
    return [values[name] for name in sorted(values)]


def _take(column: Column, rows: Sequence[int]) -> Column:
    if isinstance(rows, range) and rows.step == 1:
        return column[rows.start : rows.stop]
    if isinstance(column, Tensor):
        return column[torch.tensor(rows, dtype=torch.long)]
    return [column[row] for row in rows]
