"""Rows with their original values, and where each came from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd

from calibrant.core.errors import InputError
from calibrant.data.cells import Where, counted, finite_numbers, fold, listed, read_numbers, with_point

SAMPLE_ROWS = 500
_CELLS_AT_ONCE = 2**16


@dataclass(frozen=True)
class Doubt:
    """A header that may be a row of data, and the file's `format` if it is."""

    line: int
    cells: Sequence[Any]
    format: str


@dataclass(frozen=True)
class Origin:
    """One file or in-memory source, and how it was read."""

    name: str
    format: str
    unit: str = "row"
    header: bool = True
    warnings: tuple[str, ...] = ()
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For what `datasets` made, the names behind each ClassLabel column."""
    doubt: Doubt | None = None
    decimal_comma: bool = False
    """Whether the file's first rows show that 1,234 is a fraction."""


@dataclass(frozen=True)
class Table:
    """`frame` has str column names. Row i came from line `lines[i]` of `origins[parts[i]]`."""

    name: str
    frame: pd.DataFrame
    origins: tuple[Origin, ...]
    parts: np.ndarray
    lines: np.ndarray
    streamed: bool = False
    """Whether these may be only some of the source's rows."""

    @staticmethod
    def of(origin: Origin, frame: pd.DataFrame, lines: Iterable[int]) -> "Table":
        return Table(
            origin.name, frame, (origin,), np.zeros(len(frame), np.int64), np.fromiter(lines, np.int64)
        )

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def names(self) -> list[str]:
        return self.frame.columns.tolist()

    @property
    def header(self) -> bool:
        """False if the columns are named by position."""
        return self.origins[0].header

    @property
    def warnings(self) -> list[str]:
        return [warning for origin in self.origins for warning in origin.warnings]

    def where(self, row: int) -> str:
        origin = self.origins[self.parts[row]]
        return f"{origin.name}, {origin.unit} {self.lines[row]}"

    def cells(self, column: str) -> list[Any]:
        return self.frame[column].tolist()

    def numbers(
        self, columns: Sequence[str], read: Callable[[list[Any], Where, str], np.ndarray] = read_numbers
    ) -> np.ndarray:
        """(rows, columns) finite float64. If some cell is not plainly a number, `read` takes each column."""
        part = self.frame[list(columns)]
        if all(dtype.kind in "fiub" for dtype in part.dtypes):
            values = np.array(part.to_numpy(np.float64, na_value=np.nan), order="C")
            if np.isfinite(values).all():
                return values
        else:  # Row by row is the order in which the cells lie in memory.
            cells = part.to_numpy(object).ravel()
            pieces = np.array_split(cells, len(cells) // _CELLS_AT_ONCE + 1)
            found = [numbers for piece in pieces if (numbers := finite_numbers(piece.tolist())) is not None]
            if len(found) == len(pieces):
                return np.concatenate(found).reshape(part.shape)
        return np.stack([read(self.pointed(column), self.where, column) for column in columns], 1)

    def pointed(self, column: str) -> list[Any]:
        """The cells, with a point for the comma in the numbers of a file that has decimal commas."""
        cells, commas = self.cells(column), [origin.decimal_comma for origin in self.origins]
        if not any(commas) or any(isinstance(cell, str) and "." in cell for cell in cells):
            return cells
        return [
            with_point(cell) if commas[part] else cell for cell, part in zip(cells, self.parts, strict=True)
        ]

    def sample(self, column: str) -> list[Any]:
        """Cells from evenly spaced rows, since files are often sorted by label."""
        return self.frame[column].iloc[:: max(len(self) // SAMPLE_ROWS, 1)].tolist()

    def find(self, name: str) -> str | None:
        """The column with this name, in any case."""
        if name in self.frame.columns:
            return name
        return next((column for column in self.names if fold(column) == fold(name)), None)

    def require(self, name: str, flag: str) -> str:
        column = self.find(name)
        if column is None:
            raise InputError(
                f"{self.name} has no column {name!r}, which {flag} names. {self.describe_columns()}"
            )
        return column

    def note(self, roles: Mapping[str, Sequence[str | None]]) -> str:
        """How the table was read, and which columns play each role."""
        files = f" in {len(self.origins)} files" if len(self.origins) > 1 else ""
        formats = " / ".join(dict.fromkeys(origin.format for origin in self.origins))
        used = {role: list(filter(None, names)) for role, names in roles.items()}
        picks = "; ".join(f"{role} from {listed(names, 3)}" for role, names in used.items() if names)
        size = "" if self.streamed else f": {counted(len(self), 'row')}{files}"
        return f"{self.name}{size} ({formats}); {picks}"

    def describe_columns(self) -> str:
        opening = "Its columns are" if self.header else "No header was found, so its columns are"
        return f"{opening} {listed(self.names)}."


def chunk_records(
    origin: Origin, names: Sequence[str], records: Iterable[tuple[int, Sequence[Any]]], chunk_rows: int
) -> Iterator[Table]:
    """Tables of (line, cells) records, or one empty table. The object dtype keeps each value as it is."""
    remaining, first = iter(records), True
    while (chunk := list(islice(remaining, chunk_rows))) or first:
        lines, rows, first = [line for line, _ in chunk], [row for _, row in chunk], False
        cells = np.fromiter(chain.from_iterable(rows), object).reshape(len(rows), len(names))
        frame = pd.DataFrame(cells, columns=list(names), dtype=object, copy=False)
        yield Table.of(origin, frame, lines)


def chunk_frame(origin: Origin, frame: pd.DataFrame, chunk_rows: int) -> Iterator[Table]:
    """Tables of the rows, numbered from 1, or one empty table."""
    for start in range(0, max(len(frame), 1), chunk_rows):
        chunk = frame.iloc[start : start + chunk_rows].reset_index(drop=True)
        yield Table.of(origin, chunk, range(start + 1, start + len(chunk) + 1))


def distinct_names(names: Iterable[object], source: str) -> list[str]:
    texts = [str(name) for name in names]
    seen: set[str] = set()
    for text in texts:
        if text in seen:
            raise InputError(f"{source} has two columns named {text!r}. Rename or remove one.")
        seen.add(text)
    return texts
