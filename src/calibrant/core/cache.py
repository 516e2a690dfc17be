"""The cache folder: private to its owner, and kept under a size limit by dropping what was used longest ago."""

import math
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs
from filelock import FileLock

from calibrant.core.errors import InputError
from calibrant.core.files import atomic

ENCODED, TOKENS = "encoded", "tokens"
_PARTS = {ENCODED, TOKENS, "answers", "written", "data"}
_HEX = "[0-9a-f]"
_KEY = _HEX * 32
# Only what has one of these names is ever deleted.
_FILES = (
    f"{ENCODED}/{_KEY}/{_KEY}.safetensors",
    f"{ENCODED}/{_KEY}/.*.partial",
    f"answers/{_KEY}/{_HEX * 2}/{_KEY}",  # as version 0.1 wrote them
)
_CORPORA = (f"{TOKENS}/{_KEY}", f"{TOKENS}/{_KEY}.partial")
_GIGABYTES = 20
_SLACK = 0.1  # the share of the limit that a process may write between two trims
_IN_USE_SECONDS = 3600
_room: dict[tuple[Path, float], float] = {}


def cache_folder(part: str = "") -> Path:
    """`CALIBRANT_CACHE` or the user's cache folder for this platform, or a `part` of it, made private.

    A folder that also holds other things, as a home folder does, keeps its mode. Only its parts are closed.
    """
    root = Path(os.environ.get("CALIBRANT_CACHE") or platformdirs.user_cache_dir("calibrant")).expanduser()
    with suppress(OSError):
        root.mkdir(0o700, parents=True, exist_ok=True)
        if (mode := root.stat().st_mode) & 0o077:
            if not mode & stat.S_ISVTX and all(entry.name in _PARTS for entry in root.iterdir()):
                root.chmod(0o700)
            for name in _PARTS - {"data"} | {part} - {""}:
                with suppress(OSError):
                    (root / name).chmod(0o700)
        (root / part).mkdir(0o700, exist_ok=True)
    return root / part


def read_entry(path: Path) -> bytes:
    """Read, not mapped: a mapped file that another process cuts short would kill this one."""
    content = path.read_bytes()
    mark_used(path)
    return content


def write_entry(path: Path, content: bytes) -> None:
    """A failure costs only a recompute. So does a power cut, since each entry has a checksum."""
    with suppress(OSError):
        path.parent.mkdir(0o700, exist_ok=True)
        with atomic(path, durable=False) as temporary:
            temporary.touch(0o600)
            temporary.write_bytes(content)
    grown(len(content))


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def grown(size: float) -> None:
    """Count what was just written, and trim the cache if it may now be over its limit."""
    root, limit = key = cache_folder(), _limit()
    _room[key] = _room.get(key, 0) - size
    if _room[key] < 0:
        _room[key] = _SLACK * limit
        with suppress(OSError):
            _trim(root, (1 - _SLACK) * limit)


def _limit() -> float:
    text = os.environ.get("CALIBRANT_CACHE_GB") or str(_GIGABYTES)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e9
    raise InputError(f"CALIBRANT_CACHE_GB is {text!r}. Give the cache's size limit in gigabytes, such as 5.")


def _trim(root: Path, size: float) -> None:
    entries = sorted(_entries(root))
    excess = sum(length for _, length, _ in entries) - size
    for _, length, path in entries:
        if excess <= 0:
            return
        with suppress(OSError):
            _remove(path)
            excess -= length
            for folder in path.relative_to(root).parents[:-2]:
                (root / folder).rmdir()  # if it is empty


def _entries(root: Path) -> Iterator[tuple[float, int, Path]]:
    """When each was last used, its size and its place. The tokens of a run in progress are left out."""
    for pattern in (*_FILES, *_CORPORA):
        for path in root.glob(pattern):
            with suppress(OSError):  # Another process may have removed it.
                found = path.lstat()
                if pattern in _FILES and stat.S_ISREG(found.st_mode):
                    yield found.st_mtime, found.st_size, path
                elif pattern in _CORPORA and stat.S_ISDIR(found.st_mode) and _is_idle(path):
                    yield found.st_mtime, sum(file.stat().st_size for file in path.iterdir()), path


def _is_idle(corpus: Path) -> bool:
    return time.time() - corpus.stat().st_mtime > _IN_USE_SECONDS


def _remove(path: Path) -> None:
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    with FileLock(path.with_suffix(".lock"), timeout=0):  # held by whoever writes or opens it
        if _is_idle(path):
            shutil.rmtree(path)
