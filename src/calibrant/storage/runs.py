"""The folder of a long run, which fills over time and may be stopped and resumed."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from filelock import FileLock, Timeout

from calibrant.core.errors import InputError
from calibrant.storage.folders import OutputFolder

_LOCK = ".calibrant.lock"


class RunFolder(OutputFolder):
    """Its manifest lists top-level `names` from the start, so that a run that was killed knows its own files."""

    manifest = ".calibrant-run.json"  # apart from the report's, whose files are replaced as a whole

    def __init__(self, path: str | os.PathLike[str], kind: str, names: Sequence[str]) -> None:
        super().__init__(path, kind, names)
        self._names = names

    @contextmanager
    def held(self) -> Iterator[None]:
        """Claim the names, keep other runs out, and clear what a killed run left half written."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK).acquire(timeout=0)
        except Timeout as error:
            raise InputError(
                f"Another run is writing to {self.path}. Let it end, or choose another --out."
            ) from error
        with lock:
            self._record(self._written() | set(self._names))
            own = [self.path, *(sub for name in self._names for sub in (self.path / name).glob("*/"))]
            for leftover in (path for folder in own for path in folder.glob(".*.partial")):
                if leftover.is_dir():
                    shutil.rmtree(leftover)
                else:
                    leftover.unlink()
            yield
