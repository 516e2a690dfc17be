"""Atomic writes, and the cache folder."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """`CALIBRANT_CACHE`, or the user's cache folder for this platform."""
    return Path(os.environ.get("CALIBRANT_CACHE") or platformdirs.user_cache_dir("calibrant")).expanduser()


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which takes its place only if the block succeeds.

    A file that is not `durable` may be damaged by a power cut, but does not wait for the disk.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex[:12]}.partial")
    try:
        yield temporary
        if durable:
            with temporary.open("r+b") as written:
                os.fsync(written.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
