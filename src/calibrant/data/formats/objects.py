"""JSON, JSON Lines, and the Python lists and dicts that have the same shapes."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from calibrant.core.errors import InputError
from calibrant.data.cells import is_list, listed, shown
from calibrant.data.formats import limits
from calibrant.data.formats.opening import TextFile, format_suffix
from calibrant.data.names import is_known
from calibrant.data.table import Origin, Table, chunk_records, distinct_names

Items = Callable[[], Iterable[tuple[int, Any]]]
"""Numbered rows, which can be gone through more than once."""


def read_json(path: Path, chunk_rows: int) -> Iterator[Table]:
    """One value a line, or one document: the content decides, since either gets either extension."""
    file = TextFile.at(path)
    head = list(islice((line for line in file.lines() if line.strip()), 2))
    if not head:
        return
    if _has_a_row_a_line(head, format_suffix(path)):

        def items() -> Iterator[tuple[int, Any]]:
            return ((n, _parse(line, path, n)) for n, line in enumerate(file.lines(), 1) if line.strip())

        origin = Origin(str(path), f"JSON Lines, {file.encoding.name}", "line")
        yield from _item_tables(origin, items, chunk_rows)
    else:
        document = _parse("".join(file.lines()), path, 1)
        origin = Origin(str(path), f"JSON, {file.encoding.name}")
        yield from object_tables(document, origin, chunk_rows)


def load_json(path: Path) -> Any:
    return _parse("".join(TextFile.at(path).lines()), path, 1)


def _has_a_row_a_line(head: list[str], suffix: str) -> bool:
    try:
        first = json.loads(head[0])
    except (ValueError, RecursionError):
        return suffix != ".json" and head[0].lstrip().startswith('{"')
    return len(head) > 1 or (suffix != ".json" and not isinstance(first, list))


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        value = json.loads(text.rstrip())
    except RecursionError:
        raise limits.too_deep(f"{path}, line {line}") from None
    except json.JSONDecodeError as error:
        near = shown(text[max(error.pos - 20, 0) :])
        raise InputError(
            f"{path}, line {line + error.lineno - 1}: not valid JSON near {near} "
            f"({error.msg}). Correct it; JSON allows no comments or trailing commas."
        ) from error
    except ValueError as error:  # Python refuses an integer of thousands of digits.
        raise InputError(f"{path}, line {line}: a number is too long. Write it in quotes.") from error
    if (
        isinstance(value, dict | list)
        and text.count("[") + text.count("{") > limits.NESTING
        and limits.is_too_deep(value)
    ):
        raise limits.too_deep(f"{path}, line {line}")
    return value


def object_tables(value: Any, origin: Origin, chunk_rows: int) -> Iterator[Table]:
    """A list of objects, of lists or of texts, or a dict of columns."""
    name = origin.name
    rows = _rows_of(value, name) if isinstance(value, Mapping) else value
    if not isinstance(rows, list | tuple):
        raise InputError(
            f"{name} holds {shown(value)}, not a table. Give a list of rows or a dict of columns."
        )
    return _item_tables(origin, lambda: enumerate(rows, 1), chunk_rows)


def _rows_of(value: Mapping[Any, Any], name: str) -> list[Any]:
    if value and all(isinstance(column, Mapping) for column in value.values()):  # DataFrame.to_json's default
        if not any(is_known(str(key)) for key in value) and any(
            map(is_known, map(str, next(iter(value.values()))))
        ):
            return list(value.values())  # rows keyed by their ids
        index = dict.fromkeys(key for column in value.values() for key in column)
        return [{key: column.get(row) for key, column in value.items()} for row in index]
    lists = {key: part.tolist() if hasattr(part, "tolist") else part for key, part in value.items()}
    lists = {key: list(part) for key, part in lists.items() if isinstance(part, list | tuple | range)}
    if len(lists) == len(value) > 1 or (len(lists) == len(value) == 1 and not _holds_rows(*lists.values())):
        if len({len(part) for part in lists.values()}) > 1 or all(map(_holds_rows, lists.values())):
            sizes = listed([f"{key} ({len(part)})" for key, part in lists.items()])
            raise InputError(
                f"{name} is not one table: it holds {sizes}. Give one split, with columns of equal length."
            )
        return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    wrapped = [part for part in lists.values() if _holds_rows(part)]  # {"version": 1, "data": [...]}
    return wrapped[0] if len(wrapped) == 1 else [value] if value else []


def _holds_rows(part: list[Any]) -> bool:
    return bool(part) and (isinstance(part[0], Mapping) or is_list(part[0]))


def _shape(item: Any) -> str:
    return (
        "an object" if isinstance(item, Mapping) else f"a list of {len(item)}" if is_list(item) else "a text"
    )


def _item_tables(origin: Origin, items: Items, chunk_rows: int) -> Iterator[Table]:
    """A first pass collects every key, so that all chunks have the same columns."""
    keys: dict[Any, Any] = {}
    shape, width = None, 1
    for line, item in items():
        shape = shape or _shape(item)
        if _shape(item) != shape:
            raise InputError(
                f"{origin.name}, {origin.unit} {line} is {_shape(item)}, but the first is {shape}. "
                "Give every row the same form."
            )
        if isinstance(item, Mapping):
            keys.update(item)
        elif is_list(item):
            width = len(item)
    shape = shape or "a text"
    if shape == "an object":
        names = distinct_names(keys, origin.name)
        records = ((line, [item.get(key) for key in keys]) for line, item in items())
    elif shape == "a text":
        names, records = ["text"], ((line, [item]) for line, item in items())
    else:
        names, records = [str(i + 1) for i in range(width)], ((line, list(item)) for line, item in items())
    if names:
        origin = replace(origin, header=shape in ("an object", "a text"))
        yield from chunk_records(origin, names, records, chunk_rows)
