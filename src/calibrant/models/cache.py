"""Shards of encoded rows on disk. Any failure here costs only a recompute."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, float64, tensor

from calibrant.core.cache import ENCODED, cache_folder, read_entry, write_entry

VERSION = 1
"""Raise this whenever the same key would give different tensors."""
SHARD_ROWS = 2048
_RECORD = "record"


@dataclass(frozen=True)
class Cost:
    """What a shard's first computation found."""

    seconds: float
    truncated: int


def shard_path(settings: object, rows_digest: str) -> Path:
    key = hashlib.sha256(json.dumps([VERSION, settings], sort_keys=True, default=str).encode()).hexdigest()
    return cache_folder(ENCODED) / key[:32] / f"{rows_digest[:32]}.safetensors"


def read_shard(path: Path, into: Mapping[str, Tensor]) -> Cost | None:
    """Fill `into` from the shard, or return None if it is absent or damaged."""
    try:
        stored = load(read_entry(path))
        seconds, truncated, checksum = stored.pop(_RECORD).tolist()
    except (OSError, SafetensorError, KeyError, ValueError, TypeError, RuntimeError):
        return None
    if _layout(stored) != _layout(into) or checksum != _checksum(stored, seconds, truncated):
        return None
    for name, part in into.items():
        part.copy_(stored[name])
    return Cost(seconds, int(truncated))


def write_shard(path: Path, parts: Mapping[str, Tensor], cost: Cost) -> None:
    values = [cost.seconds, float(cost.truncated)]
    record = tensor([*values, _checksum(parts, *values)], dtype=float64)
    write_entry(path, save({**parts, _RECORD: record}))


def _layout(parts: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: (part.shape, part.dtype) for name, part in parts.items()}


def _checksum(parts: Mapping[str, Tensor], *values: float) -> int:
    checksum = zlib.crc32(repr(values).encode())
    for name in sorted(parts):
        checksum = zlib.crc32(parts[name].numpy().data, checksum)
    return checksum


def spans(rows: int) -> list[range]:
    """The rows of each shard."""
    return [range(start, min(start + SHARD_ROWS, rows)) for start in range(0, rows, SHARD_ROWS)]
