"""The pictures and the labels in a table."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from calibrant.core.errors import InputError
from calibrant.data import Columns, Table
from calibrant.data.cells import as_text, fold, is_missing, listed, mended, shown
from calibrant.data.names import is_label_name, words
from calibrant.data.table import distinct_names
from calibrant.sources.pictures.decoding import Picture
from calibrant.sources.pictures.folders import SUFFIXES

_PATH_NAMES = ("path", "file", "filename", "filepath", "image", "img", "picture", "photo")


def with_true_header(chunks: Iterable[Table]) -> Iterator[Table]:
    """A file's first line is a row if it names a picture, and a header if only the lines below do."""
    header: list[str] = []
    for number, table in enumerate(chunks):
        origins, frame, lines, parts = table.origins, table.frame, table.lines, table.parts
        is_file = os.path.isfile(origins[0].name)  # noqa: PTH113
        if number == 0 and is_file and not table.header and len(table) > 1:
            first, second = (frame.iloc[row].tolist() for row in (0, 1))
            if any(map(is_picture, second)) and not any(
                re.search(r"[./\\]", as_text(cell)) for cell in first
            ):
                header = list(map(as_text, first))
        if header:
            kept = np.array([list(map(as_text, row)) != header for row in frame.to_numpy()])
            names = distinct_names((name or f"Unnamed: {at}" for at, name in enumerate(header)), table.name)
            frame, lines, parts = frame[kept].set_axis(names, axis=1), lines[kept], parts[kept]
        elif is_file and table.header and any(map(is_picture, table.names)):
            if number == 0:
                frame = pd.concat([pd.DataFrame([table.names], columns=table.names, dtype=object), frame])
                lines, parts = np.append(1, lines), np.append(0, parts)
            frame = frame.set_axis([str(at + 1) for at in range(frame.shape[1])], axis=1)
        else:
            yield table
            continue
        origins = tuple(replace(o, header=bool(header), format=o.format.split(",")[0]) for o in origins)
        yield replace(table, frame=frame.reset_index(drop=True), origins=origins, lines=lines, parts=parts)


def picture_column(table: Table, columns: Columns, usual: str | None) -> str:
    if columns.text is not None:
        return table.require(columns.text, "--text-column")
    if usual is not None and table.header and (found := table.find(usual)):
        return found
    free = [name for name in table.names if name != columns.label]
    candidates = (
        [name for name in free if any(map(is_picture, table.frame[name].iloc[:20]))]
        or [name for name in free if words(name) & set(_PATH_NAMES)]
        or free[: len(table.names) == 1]
    )
    if len(candidates) != 1:
        finding = f"could be in any of {listed(candidates)}" if candidates else "were not found"
        raise InputError(
            f"The pictures of {table.name} {finding}. {table.describe_columns()} Name the column of paths with "
            "--text-column."
        )
    return candidates[0]


def pictures_in(table: Table, column: str) -> list[Picture]:
    """A relative path starts from the table's own folder, or from the working one if the table is no file."""
    folders = [
        Path(origin.name).parent if origin.format != "pictures" and os.path.isfile(origin.name) else Path()  # noqa: PTH113
        for origin in table.origins
    ]
    pictures = []
    for row, (cell, part) in enumerate(zip(table.cells(column), table.parts.tolist(), strict=True)):
        where = table.where(row)
        if isinstance(cell, dict):  # as `datasets` stores them
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes) or _is_image(cell):
            pictures.append(Picture(cell, "", f"{where}: the cell in {column!r}"))
        elif isinstance(cell, str | os.PathLike) and (name := os.fspath(cell)).strip():
            path = folders[part] / os.path.expanduser(name)  # noqa: PTH111
            place = str(path) if table.origins[part].format == "pictures" else f"{where}: {path}"
            pictures.append(Picture(path.absolute(), mended(name), place))
        else:
            found = "is blank" if is_missing(cell) or isinstance(cell, str) else f"holds {shown(cell)}"
            raise InputError(f"{where}: column {column!r} {found}. Give the path of a picture.")
    return pictures


def distinct_labels(names: Sequence[str]) -> tuple[str, ...]:
    """ImageNet has two classes called "crane". Such names get their output's number."""
    uses = Counter(names)
    return tuple(name if uses[name] == 1 else f"{name} {index}" for index, name in enumerate(names))


def for_labels(table: Table, columns: Columns, labels: Sequence[str]) -> Table:
    """The table as a reader of texts takes it. A label such as "tabby, tabby cat" may go by either name."""
    pairs = {(fold(name), label) for label in labels for name in label.split(",")}
    uses, whole = Counter(name for name, _ in pairs), set(map(fold, labels))
    full = {name: label for name, label in pairs if uses[name] == 1 and name not in whole}
    frame = table.frame.assign(**{str(columns.text): "picture"})
    for name in table.names if full else ():
        if name != columns.text and (name == table.find(columns.label or "") or is_label_name(name)):
            frame[name] = [full.get(fold(c), c) if isinstance(c, str) else c for c in table.cells(name)]
    return replace(table, frame=frame)


def _is_image(cell: Any) -> bool:
    return any(kind.__module__ == "PIL.Image" for kind in type(cell).__mro__)


def is_picture(cell: Any) -> bool:
    if isinstance(cell, str | os.PathLike):
        return os.fspath(cell).lower().endswith(SUFFIXES)
    return isinstance(cell, bytes) or _is_image(cell) or (isinstance(cell, dict) and "bytes" in cell)
