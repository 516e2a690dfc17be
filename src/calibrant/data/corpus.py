"""Unlabelled text to pre-train on, read as a stream: files, or FineWeb-Edu from the hub."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibrant.core.encodings import chosen_encoding
from calibrant.core.errors import InputError, missing_extra
from calibrant.data.cells import counted, is_missing, listed, shown
from calibrant.data.formats.arrow import saved_files
from calibrant.data.formats.opening import TextFile, format_suffix
from calibrant.data.names import TEXT_WORDS
from calibrant.data.reading import stream_table
from calibrant.data.table import Table

FINEWEB_EDU = "fineweb-edu"
_REPOSITORY, _SUBSET = "HuggingFaceFW/fineweb-edu", "sample-10BT"
_TABLES = (".jsonl", ".ndjson", ".json", ".parquet", ".pq", ".arrow", ".csv", ".tsv")
_PLAIN = (".txt", ".text", ".md", ".rst", ".tokens", ".raw")
_PASSAGE_CHARACTERS = 2**16

Passage = tuple[str, bool]
"""Some text, and whether it ends its document."""


@dataclass(frozen=True)
class Corpus:
    """A plain text file is one document, and so is each row of a table. With no `files`, it is FineWeb-Edu."""

    name: str
    files: tuple[Path, ...] = ()
    text_column: str | None = None
    warnings: tuple[str, ...] = ()

    def identity(self) -> list[Any]:
        """Changes when the text may have, without reading it."""
        if not self.files:
            return [_REPOSITORY, _SUBSET]
        stats = [(str(path.resolve()), path.stat()) for path in self.files]
        files = [[name, stat.st_size, stat.st_mtime_ns] for name, stat in stats]
        return [self.text_column, *files, *filter(None, [chosen_encoding()])]

    def passages(self) -> Iterator[Passage]:
        if not self.files:
            yield from _stream_fineweb()
        for path in self.files:
            if format_suffix(path) in _TABLES:
                for table in stream_table(path, "corpus", 512):
                    yield from _table_passages(table, self.text_column)
            elif path.stat().st_size:
                yield from _plain_passages(path)


def open_corpus(
    source: str | os.PathLike[str], text_column: str | None = None, output_mark: str | None = None
) -> Corpus:
    """A file, a folder with its subfolders, a pattern, or the word `fineweb-edu`.

    A subfolder with a file called `output_mark` is the output of a run, and no part of the corpus.
    """
    path = Path(source).expanduser()
    if not str(source).strip():
        raise InputError(f"The corpus has no name. Give a file, a folder, a pattern or {FINEWEB_EDU}.")
    if str(source).lower() in (FINEWEB_EDU, _REPOSITORY.lower()) and not path.exists():
        return Corpus(FINEWEB_EDU)
    others: list[str] = []
    if path.is_dir() and (saved := saved_files(path)):
        files = saved
    elif path.is_dir():
        found = [file for file in sorted(path.rglob("*")) if file.is_file()]
        outputs = {file.parent for file in found if file.name == output_mark} - {path}
        found = [file for file in found if outputs.isdisjoint(file.parents)]
        found = [file for file in found if not any(part[0] == "." for part in file.relative_to(path).parts)]
        files = [file for file in found if _holds_text(file)]
        others = [file.name for file in found if not _holds_text(file)]
    else:
        matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
        files = [file for file in matches if file.is_file()]
    if not files:
        raise InputError(
            f"No text was found at {source}. Give .txt, .jsonl or .parquet files, a folder of them, or {FINEWEB_EDU}."
        )
    skipped = f"{counted(len(others), 'file')} in {source} had no known extension and went unread: {listed(others, 5)}."
    return Corpus(str(source), tuple(files), text_column, (skipped,) if others else ())


def _holds_text(path: Path) -> bool:
    try:
        return format_suffix(path) in _TABLES + _PLAIN
    except InputError:  # an archive of several files
        return False


def _plain_passages(path: Path) -> Iterator[Passage]:
    lines: list[str] = []
    size = 0
    for line in TextFile.at(path).lines():
        if size >= _PASSAGE_CHARACTERS:
            yield "".join(lines), False
            lines, size = [], 0
        lines.append(line.replace("\r\n", "\n"))
        size += len(line)
    yield "".join(lines), True


def _table_passages(table: Table, asked: str | None) -> Iterator[Passage]:
    if asked is not None:
        column = table.require(asked, "--text-column")
    else:
        likely = [name for name in table.names if name.lower() in TEXT_WORDS] or table.names
        if (found := table.find("text") or (likely[0] if len(likely) == 1 else None)) is None:
            raise InputError(
                f"No column of texts was found in {table.name}. {table.describe_columns()} "
                "Name one with --text-column."
            )
        column = found
    for row, cell in enumerate(table.cells(column)):
        if not isinstance(cell, str):
            held = "no text" if is_missing(cell) else shown(cell)
            raise InputError(
                f"{table.where(row)}: column {column!r} holds {held}. Give a string in every row."
            )
        yield cell, True


def _stream_fineweb() -> Iterator[Passage]:
    try:
        import datasets
    except ImportError as error:
        raise missing_extra("Streaming FineWeb-Edu", "hub") from error
    try:
        rows = datasets.load_dataset(_REPOSITORY, _SUBSET, split="train", streaming=True)
        for batch in rows.select_columns(["text"]).iter(512):
            yield from ((text, True) for text in batch["text"])
    except Exception as error:  # The hub client, its transport and Arrow each have error types of their own.
        raise InputError(
            f"Streaming {_REPOSITORY} failed ({type(error).__name__}). Check the connection, or download the "
            "Parquet files of its sample/10BT folder and give their folder as --corpus."
        ) from error
