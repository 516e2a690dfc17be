"""CSV, TSV and plain text: find the separator and the quoting, then read."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from calibrant.core.errors import InputError
from calibrant.data.cells import as_number, decimal_marks, fold, looks_numeric
from calibrant.data.formats import limits
from calibrant.data.formats.grid import (
    Line,
    find_grid,
    find_header,
    grid_tables,
    is_filled,
    is_text_header,
    known_names,
)
from calibrant.data.formats.opening import TextFile, format_suffix
from calibrant.data.table import SAMPLE_ROWS, Origin, Table

_SEPARATORS = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar"}  # Ties go to the earlier one.
_NO_SEPARATOR = "\uffff"  # a code point that Unicode keeps out of text
_COMMENT = re.compile(r"^#(?![A-Z])")  # unlike #N/A
_R_HEADER = re.compile(r'"[^"]*"( "[^"]*")+\s*')
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')


class _BadRecord(Exception):
    def __init__(self, line: int, too_long: bool) -> None:
        self.line, self.too_long = line, too_long


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quoted: bool = True
    spaced: bool = False
    escaped: bool = False
    """Whether a quote mark inside quotes is written \\", as by R."""
    row_names: bool = False
    """Whether the header lacks a place for the first column."""
    numbers: int = 0
    """The width of a table of numbers, among which a line that starts with # is a header or a comment."""

    def records(self, lines: Iterable[str], *, strict: bool = True) -> Iterator[Line]:
        """The rows that hold something, each with the line that it starts on."""
        if self.escaped:
            lines = (line.replace('\\"', '""') for line in lines)
        if self.numbers:
            lines = map(self._uncommented, lines)
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )
        start = 1
        try:
            for cells in reader:
                # A lone "" is how a one-column file writes a blank text.
                if any(map(str.strip, cells)) or (cells == [""] and self.separator == _NO_SEPARATOR):
                    yield start, ["", *cells] if self.row_names and start == 1 else cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise _BadRecord(start, "field limit" in str(error)) from error

    def _uncommented(self, line: str) -> str:
        if self.separator != " " and not _COMMENT.match(line):
            return line
        cells = _COMMENT.sub("", line).strip().split(None if self.separator == " " else self.separator)
        return "" if _COMMENT.match(line) and len(cells) != self.numbers else self.separator.join(cells)

    def describe(self) -> str:
        if self.separator == _NO_SEPARATOR:
            return "one text a line"
        return f"{_SEPARATORS.get(self.separator, 'space')}-separated{'' if self.quoted else ', quotes kept as typed'}"


_PLAIN_LINES = _Dialect(_NO_SEPARATOR, quoted=False)


def read_delimited(path: Path, chunk_rows: int) -> Iterator[Table]:
    csv.field_size_limit(limits.CELL_CHARACTERS)  # The default refuses a text over 128 kB.
    file = TextFile.at(path)
    try:
        dialect, width = _find_separator(file)
        if dialect.quoted and _is_escaped(file, dialect, width):
            dialect = replace(dialect, escaped=True)
        elif dialect.quoted:
            dialect = replace(dialect, quoted=_is_quoted(file, dialect, width))
        sample = list(islice(dialect.records(file.lines()), SAMPLE_ROWS))
        grid = find_grid(sample, str(path))
        if not grid.header_line:  # One long row must not widen the table.
            grid = replace(grid, names={i: name for i, name in grid.names.items() if i < width})
        elif dialect == _PLAIN_LINES and fold(grid.names[0]) != "text":  # "question" may be a text.
            grid = replace(grid, doubtful=sample[0][1])
        cells = [cell for _, row in sample for cell in row]
        commas = any("," in cell for cell in cells) and decimal_marks(cells) == {","}
        origin = Origin(
            str(path), f"{dialect.describe()}, {file.encoding.name}", "line", decimal_comma=commas
        )
        yield from grid_tables(origin, grid, dialect.records(file.lines()), chunk_rows, pad=False)
    except _BadRecord as error:
        if error.too_long:
            raise limits.cell_too_long(f"{path}, line {error.line}") from error
        raise InputError(
            f"{path}, line {error.line}: a quoted text does not end properly. "
            'Close it with ", and write each quote mark inside it as "".'
        ) from error


def _find_separator(file: TextFile) -> tuple[_Dialect, int]:
    """The separator that reveals a familiar header, or else splits the most rows evenly, and their width."""
    lines = list(islice((line for line in file.lines() if line.strip()), SAMPLE_ROWS))
    if matrix := _find_matrix(lines):
        return matrix, matrix.numbers
    if from_r := _find_row_names(lines):
        return from_r
    if len(lines) > 1 and not _SEPARATORS.keys() & set(lines[0]) and all(map(looks_numeric, lines[1:])):
        return _Dialect(_NO_SEPARATOR), 1  # One column, whose commas are decimal marks.
    tabular = format_suffix(file.path) in (".csv", ".tsv")
    best, found = (False, 0.5), (_Dialect(_NO_SEPARATOR, quoted=tabular), 1)
    one_column = bool(lines) and is_text_header(lines[0].strip().strip('"'))
    for separator in (*_SEPARATORS, " ") if lines and _R_HEADER.fullmatch(lines[0]) else _SEPARATORS:
        if not any(separator in line for line in lines):
            continue
        dialect = _Dialect(separator, spaced=_is_spaced(lines, separator))
        readings = [dialect, replace(dialect, quoted=False)] if separator == "\t" else [dialect]
        for reading in [*readings, replace(dialect, escaped=True)] if _may_escape(lines) else readings:
            rows = [cells for _, cells in reading.records(lines, strict=False)]
            widths = Counter(len(cells) for cells in rows if len(cells) > 1)
            if not widths:
                continue
            width, count = widths.most_common(1)[0]
            at = find_header(rows)
            known = 0 if at is None or len(rows[at]) == 1 else known_names(rows[at], rows[at + 1 :])
            named = known >= (1 if at == 0 and tabular else 2)
            if named and at is not None:
                width = len(rows[at])
            even = count / len(rows)
            plausible = tabular or separator in "\t " or (separator != "," and even == 1 and count >= 5)
            if (named or (plausible and not one_column)) and (named, even) > best:
                best, found = (named, even), (dialect, width)
    return found


def _find_matrix(lines: Sequence[str]) -> _Dialect | None:
    """Rows of numbers, as `numpy.savetxt` writes them. Commas alone may be decimal marks."""
    body = [line for line in lines if not _COMMENT.match(line)]
    numbers = body[1:] or body  # The first may be a header.
    if not any("." in line for line in numbers) or any('"' in line or "\t" in line for line in body):
        return None
    for separator in (None, ","):
        if all(as_number(cell) is not None for line in numbers for cell in line.split(separator)):
            widths = {len(line.split(separator)) for line in body}
            return _Dialect(separator or " ", numbers=widths.pop()) if len(widths) == 1 else None
    return None


def _find_row_names(lines: Sequence[str]) -> tuple[_Dialect, int] | None:
    """R's `write.table` starts each row with its own name, and gives that column no place in the header.

    Unless those names are quoted, an extra comma is more likely a decimal mark or part of a text.
    """
    quoted = sum(line.startswith('"') for line in lines[:2]) == 2
    for separator in "\t ;," if quoted else "\t " if len(lines) > 1 else "":
        dialect = _Dialect(separator, escaped=_may_escape(lines))
        try:
            widths = [len(cells) for _, cells in dialect.records(lines, strict=False)]
        except _BadRecord:  # The wrong separator can join cells into one that is too long.
            continue
        if len(widths) < 2 or set(widths[1:]) != {widths[0] + 1}:
            continue
        header, *rows = (cells for _, cells in dialect.records(lines, strict=False))
        if not is_filled([cells[-1] for cells in rows]):  # Each row ends with a separator.
            continue
        names, rest = {cells[0] for cells in rows}, [cells[1:] for cells in rows]
        coded = all(map(str.isdigit, names)) or all(looks_numeric(cells[0]) for cells in rest)
        if len(names) == len(rows) and (quoted or coded) and find_header([header, *rest]) == 0:
            return _Dialect(separator, row_names=True), len(header) + 1
    return None


def _may_escape(lines: Iterable[str]) -> bool:
    """Whether the file starts as one that quotes every text, and has a backslash before a quote mark."""
    remaining = iter(lines)
    return next(remaining, "").startswith('"') and any('\\"' in line for line in remaining)


def _is_escaped(file: TextFile, dialect: _Dialect, width: int) -> bool:
    """Only if the standard quoting fails, and this does not."""
    faults = (_first_fault(file, replace(dialect, escaped=escaped), width) for escaped in (False, True))
    return _may_escape(file.lines()) and next(faults) < next(faults) == math.inf


def _is_spaced(lines: Sequence[str], separator: str) -> bool:
    """Whether a space follows each separator, as in `1, "a text", yes`."""
    split = [line.rstrip() for line in lines if separator in line]
    spaced = separator + " "
    return (
        separator not in "\t "
        and split[0].count(separator) == split[0].count(spaced)
        and all(spaced in line for line in split)
    )


def _is_quoted(file: TextFile, dialect: _Dialect, width: int) -> bool:
    """Whether quote marks wrap fields, judged on the whole file.

    The reading that gets further wins. Many tab-separated files never quote, and there a text that opens with
    a quote mark would swallow the rows after it. So with tabs, every mark must be where a writer puts it.
    """
    if not any('"' in line for line in file.lines()):
        return True
    literal = replace(dialect, quoted=False)
    quoted_fault = _first_fault(file, dialect, width)
    if quoted_fault == math.inf and dialect.separator != "\t":
        return True
    literal_fault = _first_fault(file, literal, width)
    if quoted_fault != math.inf or literal_fault != math.inf:
        return quoted_fault >= literal_fault
    marked = literal.records(line for line in file.lines() if '"' in line)
    return all(_QUOTED.fullmatch(cell) for _, cells in marked for cell in cells if '"' in cell)


def _first_fault(file: TextFile, dialect: _Dialect, width: int) -> float:
    """The first line, below any titles, that this dialect cannot read as `width` fields."""
    first, started = math.inf, False
    try:
        for line, cells in dialect.records(file.lines()):
            fits = len(cells) >= width and not is_filled(cells[width:])
            title = not started and len(cells) < width and not cells[-1].startswith('"')
            if not fits and not title:
                return line
            first, started = min(first, line), started or fits
    except _BadRecord as error:
        return error.line
    return math.inf if started else first
