"""Excel and OpenDocument workbooks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile, is_zipfile

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from calibrant.core.errors import InputError
from calibrant.data.cells import is_blank, listed
from calibrant.data.formats.grid import Line, find_grid, find_header, grid_tables, is_filled, known_names
from calibrant.data.formats.limits import check_unpacked
from calibrant.data.formats.opening import format_suffix, open_bytes
from calibrant.data.table import SAMPLE_ROWS, Origin, Table

Sheets = dict[str, Callable[[], Iterable[Sequence[Any]]]]
"""Each visible sheet's rows, by its title."""

_DAMAGE = (BadZipFile, ParseError, CalamineError, LookupError, RuntimeError, TypeError, ValueError)


def read_workbook(path: Path, chunk_rows: int) -> Iterator[Table]:
    """The visible sheet that looks most like a table. Formulas give their last saved values."""
    kind = format_suffix(path)[1:]
    with open_bytes(path) as file:
        try:
            if is_zipfile(file):
                check_unpacked(path, sum(member.file_size for member in ZipFile(file).infolist()))
            file.seek(0)
            sheets = _xlsx_sheets(file) if kind in ("xlsx", "xlsm") else _other_sheets(file)
            samples = {title: list(islice(_lines(rows()), SAMPLE_ROWS)) for title, rows in sheets.items()}
            title = max(samples, key=lambda name: _promise(samples[name]))
            grid = find_grid(samples[title], str(path))
            rivals = [n for n in samples if n != title and _promise(samples[n]) == _promise(samples[title])]
            warning = f"{path}: read sheet {title!r}, not {listed(rivals)}. To read another, put it first."
            origin = Origin(str(path), f"{kind}, sheet {title!r}", warnings=(warning,) if rivals else ())
            yield from grid_tables(origin, grid, _lines(sheets[title]()), chunk_rows, pad=True)
        except InputError:
            raise
        except BaseException as error:
            if not isinstance(error, _DAMAGE) and type(error).__name__ != "PanicException":  # calamine's
                raise
            raise InputError(
                f"{path} is empty, damaged or not an {kind} workbook ({error}). Save it again as xlsx or CSV."
            ) from error


def _xlsx_sheets(file: IO[bytes]) -> Sheets:
    """Unlike calamine, openpyxl streams, and keeps long integers and cells such as #N/A."""
    import openpyxl  # slow to import, and seldom needed
    from openpyxl.utils.escape import unescape

    def rows(sheet: Any) -> Iterator[list[Any]]:
        sheet.reset_dimensions()  # Some programs record too small a size, which would hide rows.
        for values in sheet.iter_rows(values_only=True):
            yield [unescape(value) if isinstance(value, str) else value for value in values]

    book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    return {sheet.title: partial(rows, sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}


def _other_sheets(file: IO[bytes]) -> Sheets:
    def rows(title: str) -> Iterator[list[Any]]:
        for values in book.get_sheet_by_name(title).to_python(skip_empty_area=False):
            yield [
                int(value) if isinstance(value, float) and value.is_integer() else value for value in values
            ]

    book = CalamineWorkbook.from_filelike(file)
    visible = (sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible)
    return {title: partial(rows, title) for title in visible}


def _lines(rows: Iterable[Sequence[Any]]) -> Iterator[Line]:
    for line, cells in enumerate(map(list, rows), 1):
        if is_filled(cells):
            while is_blank(cells[-1]):
                cells.pop()
            yield line, cells


def _promise(sample: list[Line]) -> tuple[bool, int, bool]:
    rows = [cells for _, cells in sample]
    at = find_header(rows)
    known = 0 if at is None else known_names(rows[at], rows[at + 1 :])
    return len(rows) > (0 if at is None else at + 1), min(known, 2), any(len(cells) > 1 for cells in rows)
