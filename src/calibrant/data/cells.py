"""Single cells as text, names and numbers."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from calibrant.core.errors import InputError

Where = Callable[[int], str]
"""Names the place of a row, such as "val.csv, line 7"."""

_LISTS = (list, tuple, set, frozenset)
_SIGNS = str.maketrans("−－＋．", "--+.")
_DECIMAL_COMMA = re.compile(r"[-+−]?\d+,\d+(e[-+]?\d+)?", re.IGNORECASE)
_FRACTION = re.compile(r"[-+−]?\d*([.,])\d+(e[-+]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")


def is_list(cell: Any) -> bool:
    return isinstance(cell, _LISTS) or (isinstance(cell, np.ndarray) and cell.ndim > 0)


def is_missing(cell: Any) -> bool:
    return cell is None or cell is pd.NA or cell is pd.NaT or (isinstance(cell, float) and math.isnan(cell))


def as_text(cell: Any) -> str:
    """The cell as it was typed, or "" if it is missing."""
    if isinstance(cell, str):
        return cell
    return "" if is_missing(cell) else str(cell)


def as_name(cell: Any) -> str:
    """Trimmed text. A gap turns a column of whole numbers into floats, so 7.0 is "7"."""
    return as_text(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def mended(text: str) -> str:
    """With a replacement character for half of a surrogate pair, which would crash a tokenizer."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def is_blank(cell: Any) -> bool:
    return not as_text(cell).strip()


@lru_cache(4096)
def fold(name: str) -> str:
    """A name without its case and Unicode form, and with "_" between its words."""
    plain = unicodedata.normalize("NFKC", name).casefold().strip()
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "_", plain)


def as_number(cell: Any) -> float | None:
    """The number in a cell, written with a decimal point, or None."""
    if isinstance(cell, str):
        if "_" in cell:  # Python alone reads 1_0 as ten.
            return None
        cell = cell if cell.isascii() else cell.translate(_SIGNS)
    elif is_list(cell):
        return None
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return None


def finite_numbers(cells: Sequence[Any]) -> np.ndarray | None:
    """What `as_number` gives, many times faster, if every cell is plainly a finite number. Otherwise None."""
    with suppress(TypeError, ValueError, OverflowError):
        if all(type(cell) in (int, float) for cell in cells) or "_" not in "".join(cells):
            numbers = np.fromiter(map(float, cells), np.float64, len(cells))
            return numbers if np.isfinite(numbers).all() else None
    return None


def looks_numeric(cell: Any) -> bool:
    if isinstance(cell, str) and _DECIMAL_COMMA.fullmatch(cell.strip()):
        return True
    return not is_missing(cell) and as_number(cell) is not None


def share(cells: Sequence[Any], test: Callable[[Any], object]) -> float:
    """The fraction of the filled cells that pass the test."""
    filled = [cell for cell in cells if not is_blank(cell)]
    return sum(bool(test(cell)) for cell in filled) / max(len(filled), 1)


def decimal_marks(cells: Iterable[Any]) -> set[str]:
    """The marks that stand, in some cell, where no thousands mark could."""
    texts = (cell.strip() for cell in cells if isinstance(cell, str))
    return {
        found[1]
        for text in texts
        if (found := _FRACTION.fullmatch(text)) and not _MAYBE_THOUSANDS.fullmatch(text)
    }


def with_point(cell: Any) -> Any:
    return (
        cell.replace(",", ".") if isinstance(cell, str) and _DECIMAL_COMMA.fullmatch(cell.strip()) else cell
    )


def read_numbers(cells: Sequence[Any], where: Where, column: str) -> np.ndarray:
    """A column as finite float64. A decimal comma is accepted where no mark can be a thousands mark."""
    if (numbers := finite_numbers(cells)) is not None:
        return numbers
    marks = decimal_marks(cells)
    has_points = any(isinstance(cell, str) and "." in cell for cell in cells)

    def number(cell: Any) -> float | None:
        if isinstance(cell, str) and _MAYBE_THOUSANDS.fullmatch(cell.strip()):
            return as_number(with_point(cell) if marks == {","} and not has_points else cell)
        return as_number(with_point(cell) if "." in marks or not has_points else cell)

    numbers = np.array([number(cell) for cell in cells], dtype=np.float64)
    for row in np.flatnonzero(~np.isfinite(numbers))[:1]:
        found = "is blank or NaN" if is_blank(cells[row]) else f"holds {shown(cells[row])}"
        raise InputError(
            f"{where(row)}: column {column!r} {found}, which is not a finite number. "
            "Write numbers like 1234.5, with one kind of decimal mark and no thousands marks."
        )
    return numbers


def shown(cell: Any) -> str:
    """A value for a message: quoted, cut short, and with control characters escaped."""
    text = as_text(cell)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(names: Sequence[str], most: int = 12) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(shown(name) for name in names[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
