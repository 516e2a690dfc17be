"""What a model computed, as tensors on disk, so that runs resume and share work. A failure costs a recompute."""

import hashlib
import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from calibrant.core.cache import ENCODED, cache_folder, read_entry, write_entry

SHARD_ROWS = 2048
_VERSION = 1  # Raise this whenever the same key would give different tensors.
_CHECKSUM = "checksum"


def digest(*parts: object) -> str:
    text = json.dumps([_VERSION, *parts], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class TensorCache:
    """A file of named tensors for each key, which is a hex digest. `settings` is all else that decides them."""

    def __init__(self, settings: object, enabled: bool = True) -> None:
        self._folder, self.enabled = digest(settings) if enabled else "", enabled

    def path(self, key: str) -> Path:
        return cache_folder(ENCODED) / self._folder / f"{key[:32]}.safetensors"

    def get(self, key: str) -> dict[str, Tensor] | None:
        """None if the entry is absent or damaged."""
        if not self.enabled:
            return None
        try:
            stored = load(read_entry(self.path(key)))
            return stored if stored.pop(_CHECKSUM).item() == _checksum(stored) else None
        except (OSError, SafetensorError, KeyError, ValueError, TypeError, RuntimeError):
            return None

    def put(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        if self.enabled:
            tensors = {name: part.cpu().contiguous() for name, part in tensors.items()}
            write_entry(self.path(key), save(tensors | {_CHECKSUM: torch.tensor(_checksum(tensors))}))

    def get_or_compute(self, key: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        if (tensors := self.get(key)) is None:
            self.put(key, tensors := compute())
        return tensors


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name, part in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {part.dtype} {part.shape}".encode(), checksum)
        if part.numel():
            checksum = zlib.crc32(
                part.as_strided((part.numel(),), (1,)).view(torch.uint8).numpy().data, checksum
            )
    return checksum


def spans(rows: int) -> list[range]:
    """The rows of each shard."""
    return [range(start, min(start + SHARD_ROWS, rows)) for start in range(0, rows, SHARD_ROWS)]
