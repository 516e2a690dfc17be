"""Open files, compressed or not, as bytes or text."""

import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import webencodings
from pandas.io.common import get_handle

from calibrant.core.encodings import ENCODING
from calibrant.core.errors import InputError
from calibrant.data.cells import listed
from calibrant.data.formats.limits import check_unpacked

_BLOCK_BYTES = 2**16
_PACKING = re.compile(r"(\.tar)?(\.(gz|bz2|xz|zst|lz4|zip))?$")
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


def format_suffix(path: Path) -> str:
    """The extension that names the format: ".csv" for "a.CSV.gz", and for an archive that holds "a.csv"."""
    name = path.name
    if _packing(path).startswith((".zip", ".tar")):
        with _unpacked(path) as file:
            name = file.name
    return Path(_PACKING.sub("", name.lower())).suffix


def _packing(path: Path) -> str:
    return next(_PACKING.finditer(path.name.lower()))[0]


@contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    try:
        with ExitStack() as stack:
            try:
                file = _open(path, stack)
            except InputError:
                raise
            except (ValueError, RuntimeError) as error:  # several files, or a password
                raise InputError(f"Cannot unpack {path} ({error}). Unpack it, and name one file.") from error
            yield file
    except (OSError, *_DAMAGE) as error:
        if getattr(error, "errno", None):
            raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error
        raise InputError(f"{path} is damaged or cut short ({error}). Copy or export it again.") from error


def _open(path: Path, stack: ExitStack) -> IO[bytes]:
    packing = _packing(path)
    if packing in (".zst", ".lz4"):
        return stack.enter_context(pa.input_stream(path, "zstd" if packing == ".zst" else "lz4"))
    if packing != ".zip":
        return stack.enter_context(get_handle(path, "rb", compression="infer", is_text=False)).handle
    archive = stack.enter_context(zipfile.ZipFile(path))
    # pandas would count folders, and the hidden files that macOS adds.
    names = [name for name in archive.namelist() if not re.search(r"(^|/)\.[^/]*$|/$", name)]
    if len(names) != 1:
        raise InputError(f"{path} holds {listed(names) or 'nothing'}. Unpack it, and name one file.")
    return stack.enter_context(archive.open(names[0]))


def _blocks(path: Path) -> Iterator[bytes]:
    with _unpacked(path) as file:
        size = 0
        while block := file.read(_BLOCK_BYTES):
            check_unpacked(path, size := size + len(block))
            yield block


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """A file that can seek. A compressed one is unpacked into memory."""
    with _unpacked(path) as file:
        yield io.BytesIO(b"".join(_blocks(path))) if _packing(path) else file


@dataclass(frozen=True)
class TextFile:
    path: Path
    unmarked: Any = webencodings.UTF8
    """The encoding, if the file has no byte-order mark."""

    @staticmethod
    def at(path: Path) -> "TextFile":
        """One run reads several files, and `--encoding` must not garble those that are UTF-8."""
        file = TextFile(path)
        with suppress(InputError):
            if ENCODING.get() is None or not any("\x1b$" in line for line in file.lines()):  # ISO 2022
                return file
        return TextFile(path, ENCODING.get())

    @property
    def encoding(self) -> Any:
        return webencodings.decode(next(_blocks(self.path), b"")[:3], self.unmarked)[1]

    def lines(self) -> Iterator[str]:
        """Each line with its own line end, and no byte-order mark."""
        done, rest = 0, list[str]()
        try:
            for text in webencodings.iter_decode(_blocks(self.path), self.unmarked, errors="strict")[0]:
                if not rest and "\0" in text[:4]:
                    raise self._undecodable(1, b"\0")
                rest.append(text)
                if "\n" in text or "\r" in text:
                    *lines, last = io.StringIO("".join(rest), newline="")
                    done, rest = done + len(lines), [last]
                    yield from lines
        except UnicodeDecodeError as error:
            before = (
                "".join(rest) + self.encoding.codec_info.decode(error.object[: error.start], "replace")[0]
            )
            line = done + len(re.findall(r"\r\n?|\n", before)) + 1
            raise self._undecodable(line, error.object[error.start : error.end]) from error
        yield from io.StringIO("".join(rest), newline="")

    def _undecodable(self, line: int, found: bytes) -> InputError:
        return InputError(
            f"{self.path}, line {line}: the byte 0x{found[0]:02X} is not {self.encoding.name.upper()} text, so the "
            "file has another encoding, or is no text. Save it as UTF-8, or name its encoding, as in "
            "--encoding windows-1252."
        )
