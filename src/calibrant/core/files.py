"""Atomic writes."""

import hashlib
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PARTIAL = re.compile(r"(\.[0-9a-f]{12}\.partial)(\.lock)?")


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """Yield an empty, private folder inside `folder`. If this run is killed, the next to write there removes it."""
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        _clear_leftovers(folder)
    place = folder / _partial_name()
    with ExitStack() as stack:
        stack.callback(_remove, _lock_of(place))
        with suppress(OSError, NotImplementedError):  # Some network drives have no locks.
            stack.enter_context(FileLock(_lock_of(place), mode=0o600))
        stack.callback(_remove, place)
        # On Windows, files would keep a private folder's permissions when they leave it.
        place.mkdir(0o777 if os.name == "nt" else 0o700)
        yield place


def _partial_name() -> str:
    return f".{uuid.uuid4().hex[:12]}.partial"


def _lock_of(place: Path) -> Path:
    return place.with_name(place.name + ".lock")


def _clear_leftovers(folder: Path) -> None:
    """A run holds a lock for as long as it writes, and the system frees the lock of one that is killed."""
    names = (_PARTIAL.fullmatch(name) for name in os.listdir(folder))  # noqa: PTH208, as Paths are slow to make
    for place in {folder / name[1] for name in names if name}:
        with suppress(OSError, NotImplementedError):
            with FileLock(_lock_of(place), timeout=0, mode=0o600):
                _remove(place)
            _remove(_lock_of(place))


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which takes the place and the mode of `path` only if the block succeeds.

    A file that is not `durable` may be damaged by a power cut, but does not wait for the disk.
    """
    with scratch(path.parent) as folder:
        temporary = folder / "new.partial"
        if path.exists():
            temporary.touch(0o600)
        yield temporary
        move_in(temporary, path, durable=durable)


def move_in(file: Path, path: Path, like: os.stat_result | None = None, *, durable: bool = True) -> None:
    """Move a finished file to `path`, with the mode and group of the file that is there, or else of `like`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if durable:
        with file.open("r+b") as written:
            os.fsync(written.fileno())
    if (like := path.stat() if path.exists() else like) is not None:
        mode = stat.S_IMODE(like.st_mode)
        try:
            if file.stat().st_gid != like.st_gid:
                os.chown(file, -1, like.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG  # It was given to another group.
        with suppress(OSError):  # Some drives have no modes.
            file.chmod(mode)
    try:
        file.replace(path)
    except PermissionError:
        if not path.is_file():
            raise
        aside = _set_aside(path)
        try:
            file.replace(path)
        except OSError:
            aside.rename(path)
            raise


def remove_file(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        _set_aside(path)


def _set_aside(path: Path) -> Path:
    """Windows can rename a mapped file, such as an open model's weights, but not replace or delete it."""
    return path.rename(path.with_name(_partial_name()))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
