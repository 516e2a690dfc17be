"""Find the header in a grid of cells, from a delimited file or a worksheet."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from calibrant.core.errors import InputError
from calibrant.data.cells import as_text, counted, fold, is_blank, looks_numeric, share, shown
from calibrant.data.names import ID_WORDS, LABEL_NAMES, TEXT_WORDS, is_known, words
from calibrant.data.table import Doubt, Origin, Table, chunk_records, distinct_names

Line = tuple[int, Sequence[Any]]
"""A row's line number and cells."""

_MOST_TITLE_ROWS = 20
_MISSING = re.compile(r"(?i:n/?a|null|none)|#[A-Z][A-Z/\d]+[!?]?")


@dataclass(frozen=True)
class Grid:
    """The data starts after line `header_line`, which is 0 if there is no header."""

    header_line: int
    names: dict[int, str]
    width: int
    title_rows: int = 0
    doubtful: Sequence[Any] = ()
    """The header's cells, if they may be data."""

    def describe(self, unit: str) -> str:
        if not self.header_line:
            return "no header"
        skipped = f" below {counted(self.title_rows, 'title ' + unit)}" if self.title_rows else ""
        return f"header on {unit} {self.header_line}{skipped}"


def is_filled(cells: Sequence[Any]) -> bool:
    return not all(map(is_blank, cells))


def find_grid(sample: Sequence[Line], source: str) -> Grid:
    """Decide from the first filled rows."""
    rows = [cells for _, cells in sample]
    at = find_header(rows)
    if at is None:
        width = max(map(len, rows), default=0)
        return Grid(0, {i: str(i + 1) for i in range(width)}, width)
    header = [re.sub(r"^# (?=\S+$)", "", as_text(cell).strip()) for cell in rows[at]]  # numpy.savetxt's mark
    below = rows[at + 1 :]
    kept = [i for i, name in enumerate(header) if name or _column(below, i)]
    names = distinct_names((header[i] or _unnamed(i, header) for i in kept), source)
    grid = Grid(sample[at][0], dict(zip(kept, names, strict=True)), len(header), at)
    sure = at or not all(header[i] for i in kept) or _is_sure(header, below)
    return grid if sure else replace(grid, doubtful=[rows[0][i] for i in kept])


def _unnamed(index: int, header: Sequence[str]) -> str:
    """As pandas has it. A table that was saved twice with its index holds the first name already."""
    names = (f"Unnamed: {index}{f'.{copy}' if copy else ''}" for copy in range(len(header) + 1))
    return next(name for name in names if name not in header)


def _is_sure(header: Sequence[str], below: Sequence[Sequence[Any]]) -> bool:
    """Whether a header has more for it than being short."""
    familiar = [name for name in header if is_known(name) or ("_" in name and words(name) & TEXT_WORDS)]
    return bool(familiar) or _names_numbers(header, below)


def find_header(rows: Sequence[Sequence[Any]]) -> int | None:
    """The index of the row that names the columns.

    It has familiar names, or short names unlike the values below them. Rows above it must be narrower, as
    titles are, unless two familiar names put it beyond doubt.
    """
    if not rows or _is_mmlu(rows):
        return None
    if all(len(cells) == 1 for cells in rows):
        return 0 if is_text_header(as_text(rows[0][0])) or _names_numbers(rows[0], rows[1:]) else None
    filled = [sum(not is_blank(cell) for cell in cells) for cells in rows]
    filled[0] += _index_columns(rows[0], rows[1:])
    usual = sorted(filled)[len(filled) // 2]
    found, most = None, -1
    for at, cells in enumerate(rows[:_MOST_TITLE_ROWS]):
        known = known_names(cells, rows[at + 1 :])
        below_titles = all(count < filled[at] for count in filled[:at])
        if filled[at] < min(usual, 2) or 2 * filled[at] < usual or known <= most:
            continue
        if not below_titles and not all(map(_is_name, cells)):
            continue
        if known >= 2 or (below_titles and (known or _stands_out(cells, rows[at + 1 :]))):
            found, most = at, known
        if most >= 2:
            break
    return found


def _is_mmlu(rows: Sequence[Sequence[Any]]) -> bool:
    """A question, its options, which may be any words, and the answer's letter."""
    lettered = all(len(cells) > 3 and re.fullmatch("[A-E]", as_text(cells[-1])) for cells in rows)
    return lettered and not is_known(as_text(rows[0][0]))


def _index_columns(cells: Sequence[Any], below: Sequence[Sequence[Any]]) -> int:
    """How many blanks open the row above filled columns, as where pandas or R has saved an index."""
    blanks = next((i for i, cell in enumerate(cells) if not is_blank(cell)), 0)
    first = below[0] if below else ()
    named = any(is_known(as_text(cell)) for cell in cells) or all(map(_is_coded, first[:blanks]))
    return blanks if named and len(first) >= len(cells) and not any(map(is_blank, first[:blanks])) else 0


def is_text_header(line: str) -> bool:
    """Whether the first line of a single column is its name. In doubt it is a text, so that none is lost."""
    return fold(line) in TEXT_WORDS | {"label"} or bool(
        re.fullmatch(r"[A-Za-z]+(_[A-Za-z0-9]+)+", line.strip())
    )


def known_names(cells: Sequence[Any], below: Sequence[Sequence[Any]]) -> int:
    """How many familiar column names a row has. A word that recurs below, such as "question", is a label."""
    known = {i: fold(cell) for i, cell in enumerate(cells) if isinstance(cell, str) and is_known(cell)}
    fresh = {
        name for i, name in known.items() if sum(fold(as_text(c)) == name for c in _column(below, i)) < 2
    }
    if len(fresh) == 1 and not fresh & {"text", "label"} and not all(map(_is_name, cells)):
        return 0
    if (
        len(fresh) == 1
        and not fresh & (LABEL_NAMES | ID_WORDS | {"text"})
        and _is_like_the_rest(cells, below, known)
    ):
        return 0
    return len(fresh)


def _is_like_the_rest(cells: Sequence[Any], below: Sequence[Sequence[Any]], known: Collection[int]) -> bool:
    """Whether a familiar word is only a short text, as in `review,positive`: the other cells suit their columns."""
    others = {
        i: as_text(cell).strip() for i, cell in enumerate(cells) if i not in known and not is_blank(cell)
    }
    counts = [[str(start + i) for i in range(len(others))] for start in (0, 1)]
    numbered = len(others) > 1 and list(others.values()) in counts  # columns called 0, 1, 2
    return (
        bool(others)
        and not numbered
        and not any(share(_column(below, i), _is_coded) > 0.9 for i in known)
        and all(
            text in map(as_text, _column(below, i))
            or (_is_coded(text) and share(_column(below, i), _is_coded) > 0.9)
            for i, text in others.items()
        )
    )


def _column(rows: Sequence[Sequence[Any]], index: int) -> list[Any]:
    return [cells[index] for cells in rows if index < len(cells) and not is_blank(cells[index])]


def _is_name(cell: Any) -> bool:
    text = as_text(cell).strip()
    return len(text) <= 40 and len(text.split()) <= 4 and not re.search(r"[.!?。！？]$", text)


def _is_word(cell: Any) -> bool:
    return len(as_text(cell).split()) == 1


def _is_coded(cell: Any) -> bool:
    """A number, a date or a list of indices."""
    return looks_numeric(cell) or not re.search(r"[^\W\d_]", as_text(cell))


def _names_numbers(cells: Sequence[Any], below: Sequence[Sequence[Any]]) -> bool:
    """Whether a name stands above a column of numbers, dates or indices. Beside a text, "about 3" is none."""
    texts = [as_text(cell).strip() for cell in cells]
    has_prose = any(len(text.split()) > 3 for text in texts)
    return any(
        not (_is_coded(text) or _MISSING.fullmatch(text) or (has_prose and re.search(r"\s\d", text)))
        and share(_column(below, i), _is_coded) > 0.9
        for i, text in enumerate(texts)
    )


def _stands_out(cells: Sequence[Any], below: Sequence[Sequence[Any]]) -> bool:
    named = [(as_text(cell).strip(), _column(below, i)) for i, cell in enumerate(cells) if not is_blank(cell)]
    if any(
        _is_coded(name) or _MISSING.fullmatch(name) or name in map(as_text, column) for name, column in named
    ):
        return False
    if any(share(column, _is_coded) > 0.9 for _, column in named):
        return _names_numbers(cells, below)
    repeats = any(2 * len(set(map(as_text, column))) <= len(column) for _, column in named if column)
    longer = any(
        share(column, _is_name) < 0.25 or (_is_word(name) and share(column, _is_word) < 0.5)
        for name, column in named
        if column
    )
    return all(map(_is_name, cells)) and (repeats or longer)


def grid_tables(
    origin: Origin, grid: Grid, lines: Iterable[Line], chunk_rows: int, *, pad: bool
) -> Iterator[Table]:
    """The rows below the header. `pad` allows short rows, which is how worksheets store trailing blanks."""
    doubt = Doubt(grid.header_line, grid.doubtful, f"{origin.format}, no header") if grid.doubtful else None
    described = f"{origin.format}, {grid.describe(origin.unit)}"
    origin = replace(origin, format=described, header=grid.header_line > 0, doubt=doubt)
    kept = list(grid.names)
    needed = max(kept, default=-1) + 1

    def records() -> Iterator[Line]:
        for line, cells in lines:
            if line <= grid.header_line:
                continue
            if len(cells) != len(kept) or needed != len(kept):
                extra = is_filled([cell for i, cell in enumerate(cells) if i not in grid.names])
                if extra or (len(cells) < needed and not pad):
                    raise _ragged(origin, grid, line, cells)
                cells = [cells[i] if i < len(cells) else None for i in kept]
            yield line, cells

    return chunk_records(origin, list(grid.names.values()), records(), chunk_rows)


def _ragged(origin: Origin, grid: Grid, line: int, cells: Sequence[Any]) -> InputError:
    start = next(cell for cell in cells if not is_blank(cell))
    return InputError(
        f"{origin.name}, {origin.unit} {line}: the row that starts {shown(start)} has "
        f"{counted(len(cells), 'field')}, but the table has {counted(len(grid.names), 'column')}. "
        "Give every row the same columns, and put double quotes around a text that holds the separator, "
        "or a number with a decimal comma."
    )
