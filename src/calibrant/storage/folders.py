"""Write outputs atomically, and never over a file that calibrant did not write."""

import filecmp
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from calibrant.core.cache import cache_folder
from calibrant.core.errors import InputError
from calibrant.core.files import atomic, file_digest, move_in, remove_file, scratch

MANIFEST = ".calibrant.json"


class OutputFolder:
    """A folder for one `kind` of output, whose manifest lists the files that calibrant wrote there.

    Making one checks at once that the top-level `names` can be written. Other files are left alone.
    """

    manifest = MANIFEST

    def __init__(self, path: str | os.PathLike[str], kind: str, names: Iterable[str]) -> None:
        self.path, self.kind = Path(path).expanduser(), kind
        _check_writable(self.path)
        ours = {PurePosixPath(file).parts[0] for file in self._written()}
        for name in names:
            place = self.path / name
            if (
                name not in ours
                and os.path.lexists(place)
                and not (place.is_dir() and not any(place.iterdir()))
            ):
                raise _foreign(place)

    def _written(self) -> set[str]:
        try:
            manifest = json.loads((self.path / self.manifest).read_text(encoding="utf-8"))
            kind, files = manifest["kind"], {PurePosixPath(file) for file in manifest["files"]}
        except (OSError, ValueError, KeyError, TypeError):
            return set()
        if kind != self.kind:
            raise InputError(
                f"{self.path} holds calibrant's {kind} output, which {self.kind} output would replace. "
                "Choose another folder."
            )
        root = self.path.resolve()
        return {str(file) for file in files if root in (root / file).resolve().parents}

    def owns(self, folder: Path) -> bool:
        """Whether the next `replace` would remove files from this folder."""
        return any(folder.resolve() in (self.path / file).resolve().parents for file in self._written())

    def _record(self, files: set[str]) -> None:
        with atomic(self.path / self.manifest) as temporary:
            manifest = {"format": 1, "kind": self.kind, "files": sorted(files)}
            temporary.write_text(json.dumps(manifest, indent=1), encoding="utf-8")

    def withdraw(self, *files: str) -> None:
        """Remove these files of the last output, in order, before what they describe is changed."""
        written = self._written()
        for file in (file for file in files if file in written):
            remove_file(self.path / file)

    @contextmanager
    def replace(self) -> Iterator[Path]:
        """Yield an empty folder. If the block succeeds, its files replace those of the last output here.

        Top-level JSON moves in last, so a reader that finds it finds everything that it refers to. If a
        file is to change under its old name, the old JSON goes first.
        """
        before = {file: (self.path / file).stat() for file in self._written() if (self.path / file).is_file()}
        with scratch(self.path) as staging:
            yield staging
            old = self._written()
            new = {file.relative_to(staging).as_posix() for file in staging.rglob("*") if file.is_file()}
            for file in new - old:
                if os.path.lexists(self.path / file):
                    raise _foreign(self.path / file)
            self._record(old | new)
            kept = {file for file in new if not _is_index(file) and (self.path / file).is_file()}
            same = {file for file in kept if filecmp.cmp(staging / file, self.path / file, shallow=False)}
            if same != kept:
                self.withdraw(*filter(_is_index, old))
            for file in sorted(new - same, key=lambda file: (_is_index(file), file)):
                move_in(staging / file, self.path / file, _forerunner(file, before))
        for file in old - new:
            remove_file(self.path / file)
            for parent in PurePosixPath(file).parents[:-1]:
                with suppress(OSError):
                    (self.path / parent).rmdir()
        self._record(new)


class OutputFile:
    """A single file. A receipt in the cache lets a later run replace it, if nobody has changed it since."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._receipt = cache_folder("written") / hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()
        if self.path.is_dir():
            raise InputError(f"{self.path} is a folder. Name a file to write, in it or elsewhere.")
        _check_writable(self.path.parent)
        self._check_ours()

    def _check_ours(self) -> None:
        if not os.path.lexists(self.path):
            return
        with suppress(OSError):
            if self.path.stat().st_size == 0 or file_digest(self.path) in self._receipt.read_text().split():
                return
        raise _foreign(self.path)

    @contextmanager
    def replace(self) -> Iterator[Path]:
        with atomic(self.path) as temporary:
            yield temporary
            self._check_ours()
            # Until the new file is in place, a kill may leave either.
            digests = [file_digest(file) for file in (temporary, self.path) if file.exists()]
            with suppress(OSError), atomic(self._receipt) as receipt:
                receipt.write_text(" ".join(digests))


def _is_index(file: str) -> bool:
    return file.endswith(".json") and "/" not in file


def _forerunner(file: str, before: dict[str, os.stat_result]) -> os.stat_result | None:
    """Whose mode a file takes. Some change their names, as a predictor's tensors do."""
    alike = (
        old
        for old in before
        if (Path(old).parent, Path(old).suffix) == (Path(file).parent, Path(file).suffix)
    )
    others = [before[old] for old in [*alike] or filter(_is_index, before)]
    return before.get(file) or min(others, key=lambda found: found.st_mode & 0o077, default=None)


def _foreign(path: Path) -> InputError:
    return InputError(f"{path} exists and is not calibrant's own output. Move it, or choose another place.")


def _check_writable(folder: Path) -> None:
    nearest = next(
        place for place in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(place)
    )
    if not nearest.is_dir():
        raise InputError(f"Cannot write into {folder}: {nearest} is not a folder. Choose another place.")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"Cannot write into {folder}: {error.strerror}. Choose another place.") from error
