"""Write tables chunk by chunk, in the format that a file's extension names."""

import csv
import gzip
import io
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import date, datetime, time, timedelta
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from calibrant.core.errors import InputError
from calibrant.data.cells import as_text, finite_numbers, is_list, is_missing

Write = Callable[[pd.DataFrame], None]

_RUNS = re.compile(
    r"""(?<![\w.])[^\W\d][\w.]*+\((?!e?s\))  # a function, as in SUM(, but not item(s)
    | \w\s+\(\s*+(["(]|\$?[A-Za-z]++(\$?\d|\s*\())  # with a space, then a string, a cell or a function
    | [-=+@*/&^(,;]\s*+[A-Z][A-Z.\d]++\s+\(
    | ^[^|]*+\|.*!\s*+[\w'"$\0]  # a program, as in cmd|'/c calc'!A0
    | '[!\#]\$?\w | \]\w*+!\$?\w  # another file""",
    re.DOTALL | re.VERBOSE,
)
_FORMULA = re.compile(r"=(.*\w\s*\(|(?=.*\d)([-+*/^&%()=<>.:$\d\s]|[A-Za-z]{1,3}(?=\$?\d))++$)", re.DOTALL)
_XML_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS = 1_048_576, 16_384, 32_767


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_writable_format(path: Path) -> None:
    if _format(path) not in _WRITERS:
        raise InputError(
            f"Cannot tell which format to write from the name {path}. "
            f"End it with one of {', '.join(_WRITERS)}, and then .gz if you wish."
        )


@contextmanager
def table_writer(path: Path, suffix_from: Path) -> Iterator[Write]:
    """Yield a function that appends a chunk to `path`. All chunks must have the same columns."""
    check_writable_format(suffix_from)
    with path.open("wb") as raw:
        file = gzip.GzipFile("", "wb", 6, raw, mtime=0) if suffix_from.suffix.lower() == ".gz" else raw
        with file, _WRITERS[_format(suffix_from)](cast(IO[bytes], file)) as write:
            yield write


def _plain(cell: Any) -> Any:
    """Python's own types, with None for anything missing."""
    if isinstance(cell, str):
        return cell
    if is_list(cell):
        return [_plain(item) for item in cell]
    if isinstance(cell, dict):
        return {str(key): _plain(item) for key, item in cell.items()}
    cell = cell.item() if isinstance(cell, np.generic) else cell
    return None if is_missing(cell) else cell


def _rows(frame: pd.DataFrame, convert: Callable[[Any], Any]) -> Iterator[tuple[Any, ...]]:
    """`convert` must leave a finite number as it is, since columns of them skip it."""
    columns = [column.tolist() for _, column in frame.items()]
    converted = (
        [convert(_plain(cell)) for cell in cells] if finite_numbers(cells) is None else cells
        for cells in columns
    )
    return zip(*converted, strict=True)


def _strict(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, list):
        return [_strict(item) for item in value]
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and math.isinf(value) else value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _flat(value: Any) -> Any:
    """A list as "a|b", or as JSON where that would lose something."""
    if isinstance(value, list) and not any(
        isinstance(item, list | dict) or "|" in (as_text(item) or "|") for item in value
    ):
        return "|".join(map(as_text, value))
    return _json(value) if isinstance(value, list | dict) else value


def _inert(value: Any) -> Any:
    """A cell with which a spreadsheet would run a formula, a function or a program gets a leading apostrophe."""
    value = _flat(value)
    start = value.lstrip() if isinstance(value, str) else ""
    runs = start.startswith(("=", "+", "-", "@")) and (_FORMULA.match(start) or _RUNS.search(start))
    return "'" + value if runs else value


def _text(file: IO[bytes]) -> io.TextIOWrapper:
    return io.TextIOWrapper(file, "utf-8", errors="backslashreplace", newline="")


@contextmanager
def _delimited(file: IO[bytes], separator: str) -> Iterator[Write]:
    with _text(file) as text:
        writer, started = csv.writer(text, delimiter=separator), False

        def write(frame: pd.DataFrame) -> None:
            nonlocal started
            if not started:
                writer.writerow(map(_inert, frame.columns))
            started = True
            writer.writerows(_rows(frame, _inert))

        yield write


@contextmanager
def _objects(file: IO[bytes], opening: str, between: str, closing: str) -> Iterator[Write]:
    with _text(file) as text:
        text.write(opening)
        before = ""

        def write(frame: pd.DataFrame) -> None:
            nonlocal before
            names = [str(name) for name in frame.columns]
            for row in _rows(frame, _strict):
                text.write(before + _json(dict(zip(names, row, strict=True))))
                before = between

        yield write
        text.write(closing if opening or before else "")  # JSON Lines with no rows has no line.


@contextmanager
def _workbook(file: IO[bytes]) -> Iterator[Write]:
    import openpyxl  # slow to import, and seldom needed
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet, written = book.create_sheet("predictions"), 0

    def cell_of(value: Any) -> Any:
        value = _flat(value)
        dated = (
            isinstance(value, date | datetime | time | timedelta)
            and getattr(value, "tzinfo", None) is None
            and getattr(value, "year", 1901) > 1900  # Excel's calendar starts there, and with a mistake.
            and not getattr(value, "microsecond", 0) % 1000
        )
        if (
            value is None
            or dated
            or isinstance(value, bool)
            or (isinstance(value, int) and abs(value) < 10**15)
        ):
            return value
        text = _XML_UNSAFE.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value))
        if len(text) > _CELL_CHARACTERS:
            raise InputError(
                f"A text of {len(text):,} characters is too long for xlsx. Write CSV or Parquet."
            )
        cell = WriteOnlyCell(sheet, text)
        # A float goes in as digits, since openpyxl would round it to 16 of them.
        cell.data_type = "n" if isinstance(value, float) else "s"
        return cell

    def write(frame: pd.DataFrame) -> None:
        nonlocal written
        if written + len(frame) >= _SHEET_ROWS or len(frame.columns) > _SHEET_COLUMNS:
            raise InputError(
                f"An xlsx sheet holds at most {_SHEET_ROWS:,} rows and {_SHEET_COLUMNS:,} columns. "
                "Write CSV or Parquet."
            )
        if not written:
            sheet.append([cell_of(name) for name in frame.columns])
        for row in _rows(frame, _strict):
            sheet.append([cell_of(value) for value in row])
        written += len(frame)

    try:
        yield write
    finally:  # Saving is also what removes openpyxl's temporary file.
        with tempfile.TemporaryFile() as zipped:  # A zip file needs to seek, which gzip cannot.
            book.save(zipped)
            zipped.seek(0)
            file.writelines(zipped)


@contextmanager
def _parquet(file: IO[bytes]) -> Iterator[Write]:
    """Chunks wait on disk, since a column's type is known only once all have been seen."""
    types: dict[str, set[pa.DataType]] = {}
    long: set[str] = set()
    with tempfile.TemporaryFile() as waiting:
        sizes: list[int] = []

        def write(frame: pd.DataFrame) -> None:
            table = pa.table({str(name): _arrow(column) for name, column in frame.items()})
            for field in table.schema:
                types.setdefault(field.name, set()).add(field.type)
                if pa.types.is_integer(field.type) and not _fits(table[field.name], pa.float64()):
                    long.add(field.name)
            with pa.ipc.new_stream(chunk := pa.BufferOutputStream(), table.schema) as stream:
                stream.write_table(table)
            sizes.append(waiting.write(chunk.getvalue()))

        yield write
        schema = pa.schema({name: _common_type(kinds, name in long) for name, kinds in types.items()})
        waiting.seek(0)
        with pq.ParquetWriter(file, schema) as writer:
            for size in sizes:
                table = pa.ipc.open_stream(waiting.read(size)).read_all()
                writer.write_table(pa.table([_cast(table[f.name], f.type) for f in schema], schema=schema))


def _strings(cells: list[Any]) -> pa.Array:
    texts = [_json(cell) if isinstance(cell, list | dict) else as_text(cell) for cell in map(_plain, cells)]
    safe = [text.encode(errors="backslashreplace") for text in texts]
    return pa.array(safe, pa.string(), mask=np.array([is_missing(cell) for cell in cells], dtype=bool))


def _arrow(column: pd.Series) -> pa.Array:
    try:
        array = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return _strings(column.tolist())
    storable = "struct<>" not in str(array.type)  # Parquet has no empty struct.
    return array if storable else _strings(column.tolist())


def _fits(column: pa.ChunkedArray, kind: pa.DataType) -> bool:
    try:
        column.cast(kind)
    except pa.ArrowException:
        return False
    return True


def _common_type(kinds: set[pa.DataType], has_long_integers: bool) -> pa.DataType:
    """Text, where no other type holds every chunk's values as they are."""
    try:
        schemas = [pa.schema({"c": kind}) for kind in kinds]
        common = pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()
    return pa.string() if has_long_integers and pa.types.is_floating(common) else common


def _cast(column: pa.ChunkedArray, kind: pa.DataType) -> Any:
    if column.type == kind:
        return column
    return _strings(column.to_pylist()) if kind == pa.string() else column.cast(kind, safe=False)


_WRITERS: dict[str, Callable[[IO[bytes]], AbstractContextManager[Write]]] = {
    ".csv": partial(_delimited, separator=","),
    ".tsv": partial(_delimited, separator="\t"),
    ".json": partial(_objects, opening="[\n", between=",\n", closing="\n]\n"),
    ".jsonl": partial(_objects, opening="", between="\n", closing="\n"),
    ".parquet": _parquet,
    ".xlsx": _workbook,
}
