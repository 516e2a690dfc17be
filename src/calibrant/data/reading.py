"""Any source of rows as tables, whole or in chunks."""

import glob
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import pandas as pd

from calibrant.core.errors import InputError
from calibrant.data.cells import as_text, listed
from calibrant.data.formats.arrow import read_arrow, read_parquet, saved_files
from calibrant.data.formats.delimited import read_delimited
from calibrant.data.formats.first_row import Expected, settled
from calibrant.data.formats.npy import read_numpy
from calibrant.data.formats.objects import object_tables, read_json
from calibrant.data.formats.opening import format_suffix
from calibrant.data.formats.workbook import read_workbook
from calibrant.data.table import Origin, Table, chunk_frame, chunk_records, distinct_names

log = logging.getLogger("calibrant")


class Dataset(Protocol):
    """The part of `datasets.Dataset` that is used."""

    @property
    def features(self) -> Any: ...

    def with_format(self, type: None, /) -> Any: ...


TableLike: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Dataset | Sequence[Any] | Mapping[str, Any]
"""A str is a path or a glob. A list of str is texts, and a list of Path is files."""

_WHOLE = 2**18  # rows at a time, when all are wanted
_REFUSED = {".pkl", ".pickle", ".pt", ".pth", ".numbers", ".pdf", ".docx", ".7z", ".rar"}
Reader: TypeAlias = Callable[[Path, int], Iterator[Table]]
_READERS: dict[str, Reader] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], read_json),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".xlsb", ".ods"], read_workbook),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
    **dict.fromkeys([".arrow", ".feather"], read_arrow),
    **dict.fromkeys([".npy", ".npz"], read_numpy),
}


def read_table(
    source: TableLike, name: str, expected: Expected | None = None, plain: Reader = read_delimited
) -> Table:
    """All the rows. `name` is the split's, for messages about data in memory. `plain` reads files of plain text."""
    chunks = list(stream_table(source, name, _WHOLE, expected, plain))
    origins = {chunk.origins[0].name: chunk.origins[0] for chunk in chunks}
    parts = [np.full(len(chunk), list(origins).index(chunk.origins[0].name)) for chunk in chunks]
    return Table(
        str(source) if isinstance(source, str | os.PathLike) and len(origins) > 1 else " + ".join(origins),
        pd.concat([chunk.frame for chunk in chunks], ignore_index=True),
        tuple(origins.values()),
        np.concatenate(parts),
        np.concatenate([chunk.lines for chunk in chunks]),
    )


def stream_table(
    source: TableLike,
    name: str,
    chunk_rows: int = 4096,
    expected: Expected | None = None,
    plain: Reader = read_delimited,
) -> Iterator[Table]:
    """The same rows in chunks, all with the same columns."""
    first: Table | None = None
    for part_name, chunks in _parts(source, name, chunk_rows, plain):
        empty = True
        for chunk in filter(len, settled(chunks, expected or Expected())):
            empty, first = False, first or chunk
            yield _with_columns_of(first, chunk)
        if empty:
            raise InputError(f"{part_name} has no rows of data. Give the {name} split at least one row.")


def stream_inputs(
    source: TableLike,
    usual: Collection[str | None],
    chunk_rows: int = 4096,
    labels: Collection[str] = (),
    plain: Reader = read_delimited,
) -> Iterator[Table]:
    """Rows to predict on, where a file may be only a header. If all are, the one table that comes is empty.

    `usual` holds names of columns that the predictor reads, by which a lone line is known to be a header.
    """
    first = empty = None
    for part_name, chunks in _parts(source, "input", chunk_rows, plain):
        remaining = settled(chunks, Expected(usual, labels, labelled=False))
        if (opening := next(remaining, None)) is None or not opening.names:
            raise InputError(f"{part_name} has no rows of data and no header. Give it one or the other.")
        if not len(opening := _without_lone_header(opening, usual)):
            log.warning(f"{part_name} has no rows of data, so there is nothing in it to predict.")
            empty = opening
            continue
        first = first or opening
        for chunk in chain([opening], remaining):
            yield replace(_with_columns_of(first, chunk), streamed=True)
    if first is None and empty is not None:
        yield empty


def _without_lone_header(table: Table, usual: Collection[str | None]) -> Table:
    cells = [] if table.header or len(table) != 1 else [as_text(cell).strip() for cell in table.frame.iloc[0]]
    if not any(cell in usual and not cell.isdigit() for cell in cells):
        return table
    return Table.of(table.origins[0], table.frame[:0].set_axis(distinct_names(cells, table.name), axis=1), ())


def _with_columns_of(first: Table, chunk: Table) -> Table:
    if chunk.origins[0].class_names != first.origins[0].class_names:
        raise InputError(
            f"{chunk.name} and {first.name} do not name their classes alike, so an index may mean another class "
            "in each. Save both with the same ClassLabel, or with names as labels."
        )
    if chunk.names == first.names:
        return chunk
    matched = [chunk.find(column) for column in first.names]
    if set(matched) != set(chunk.names):
        raise InputError(
            f"{chunk.name} has the columns {listed(chunk.names)}, but {first.name} has "
            f"{listed(first.names)}. Files that are read together need the same columns."
        )
    return replace(chunk, frame=chunk.frame[matched].set_axis(first.names, axis=1))


def _parts(source: Any, name: str, chunk_rows: int, plain: Reader) -> list[tuple[str, Iterable[Table]]]:
    patterns = [source] if isinstance(source, str | os.PathLike) else source
    if patterns is not source or (
        isinstance(source, list | tuple) and any(isinstance(item, os.PathLike) for item in source[:_WHOLE])
    ):
        paths = dict.fromkeys(path for pattern in patterns for path in _expand(pattern))
        return [(str(path), _reader(path, plain)(path, chunk_rows)) for path in paths]
    label = f"The {name} data"
    if isinstance(source, pd.DataFrame):
        return [(label, _frame_tables(source, label, chunk_rows))]
    if hasattr(source, "with_format"):
        return [(label, _dataset_tables(source, label, chunk_rows))]
    if isinstance(source, np.ndarray | pd.Series | pd.Index):
        source = source.tolist()
    elif isinstance(source, Iterable) and not isinstance(source, Mapping | bytes | set):
        source = list(source)
    return [(label, object_tables(source, Origin(label, "in memory"), chunk_rows))]


def _expand(pattern: str | os.PathLike[str]) -> list[Path]:
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111, as Path.expanduser raises on "~no one"
    if os.path.isfile(path):  # noqa: PTH113, as Path.is_file raises on a very long name
        return [path]
    if os.path.isdir(path):  # noqa: PTH112
        if files := saved_files(path):
            return files
        raise InputError(f"{path} is a folder. Name a file in it, or a pattern such as '{path / '*.csv'}'.")
    if os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{path} is not a regular file, and it must be read twice. Save it to a file first.")
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if files := [match for match in matches if match.is_file()]:
        return files
    if re.match(r"\w{2,}://", str(pattern)):
        raise InputError(f"{pattern} is an address, and only local files are read. Download it first.")
    if re.search(r"\s", str(pattern)) and not format_suffix(path)[1:].isalnum():
        raise InputError(
            f"No such file: {str(pattern)[:80]!r}. If it is a text, put it in a file, or in a Python list."
        )
    what = "No file matches" if re.search(r"[*?]", str(path)) else "No such file:"
    raise InputError(f"{what} {path}. Check the spelling and the working folder, {Path.cwd()}.")


def _reader(path: Path, plain: Reader) -> Reader:
    suffix = format_suffix(path)
    if suffix in _REFUSED:
        raise InputError(
            f"{path}: {suffix} files cannot be read. Save it as CSV, JSON Lines, Parquet or xlsx."
        )
    return _READERS.get(suffix, plain)


def _frame_tables(frame: pd.DataFrame, name: str, chunk_rows: int) -> Iterator[Table]:
    origin = Origin(name, "DataFrame", header=not isinstance(frame.columns, pd.RangeIndex))
    if len(frame.columns):
        yield from chunk_frame(
            origin, frame.set_axis(distinct_names(frame.columns, name), axis=1), chunk_rows
        )


def class_names(source: Any) -> dict[str, Sequence[str]]:
    """The names behind each ClassLabel column of a `datasets.Dataset`, which may lie in a DataLoader or Subset."""
    while hasattr(source, "dataset") and not isinstance(source, pd.DataFrame):
        source = source.dataset
    features = source.features if hasattr(source, "with_format") else None
    kinds = {key: getattr(kind, "feature", kind) for key, kind in (features or {}).items()}
    return {key: kind.names for key, kind in kinds.items() if hasattr(kind, "names")}


def _dataset_tables(dataset: Any, name: str, chunk_rows: int) -> Iterator[Table]:
    if isinstance(dataset, Mapping):
        raise InputError(f"{name} holds the splits {listed(list(dataset))}. Pass one of them.")
    origin, done = Origin(name, "Dataset", class_names=class_names(dataset)), 0
    for batch in dataset.with_format(None).iter(chunk_rows):
        rows = list(zip(*batch.values(), strict=True))
        yield from chunk_records(origin, list(batch), enumerate(rows, done + 1), chunk_rows)
        done += len(rows)
    if not done:
        yield from chunk_records(origin, list(dataset.features or ()), (), chunk_rows)
