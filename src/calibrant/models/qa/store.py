"""Traces on disk, one file each, so that runs resume and share work. A failure costs a recompute."""

import hashlib
import json
import zlib
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load, save

from calibrant.core.cache import ANSWERS, cache_folder, read_entry, write_entry
from calibrant.models.qa.evidence import Trace

_VERSION = 1  # Raise this whenever the same key would give different tensors.


def digest(*parts: object) -> str:
    text = json.dumps([_VERSION, *parts], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class TraceStore:
    """`model` is a digest of all that decides a trace, other than its key."""

    model: str
    enabled: bool = True

    def _path(self, key: str) -> Path:
        return cache_folder(ANSWERS) / self.model / key[:2] / key

    def get(self, key: str) -> Trace | None:
        try:
            stored = read_entry(self._path(key)) if self.enabled else b""
        except OSError:
            return None
        return load(stored[4:]) if stored[4:] and stored[:4] == zlib.crc32(stored[4:]).to_bytes(4) else None

    def put(self, key: str, trace: Trace) -> None:
        if self.enabled:
            stored = save({name: part.contiguous() for name, part in trace.items()})
            write_entry(self._path(key), zlib.crc32(stored).to_bytes(4) + stored)
