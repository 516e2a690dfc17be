"""HellaSwag (Zellers et al. 2019): a context, four endings, and which of them is right."""

import os
from dataclasses import dataclass
from pathlib import Path

from calibrant.core.errors import InputError
from calibrant.data.cells import as_text, is_list, shown
from calibrant.data.formats.objects import read_json
from calibrant.data.formats.opening import TextFile

_EXPORT_LINES = 6


@dataclass(frozen=True)
class Item:
    context: str
    endings: tuple[str, ...]
    answer: int


def read_hellaswag(source: str | os.PathLike[str]) -> list[Item]:
    """The official JSON Lines, or the text export: `activity: context`, the answer, and four endings."""
    path = Path(source).expanduser()
    lines = [line.rstrip("\r\n") for line in TextFile.at(path).lines()]
    while lines and not lines[-1].strip():
        lines.pop()
    if not lines:
        raise InputError(f"{path} is empty. Give HellaSwag's hellaswag_val.jsonl.")
    return _official(path) if lines[0].lstrip().startswith("{") else _exported(path, lines)


def _official(path: Path) -> list[Item]:
    items = []
    for table in read_json(path, 4096):
        if missing := [name for name in ("ctx", "endings", "label") if name not in table.names]:
            raise InputError(
                f"{path} has no field {missing[0]!r}. Give hellaswag_val.jsonl: the test file has no labels."
            )
        rows = zip(table.cells("ctx"), table.cells("endings"), table.cells("label"), strict=True)
        items += [_item(table.where(row), *cells) for row, cells in enumerate(rows)]
    return items


def _exported(path: Path, lines: list[str]) -> list[Item]:
    """The activity is left out, as it is from the official `ctx` that published scores complete."""
    items = []
    for start in range(0, len(lines), _EXPORT_LINES):
        context, *rest = lines[start : start + _EXPORT_LINES]
        answer = rest[0] if rest else ""
        items.append(_item(f"{path}, line {start + 1}", context.split(": ", 1)[-1], rest[1:], answer))
    return items


def _item(where: str, context: object, endings: object, answer: object) -> Item:
    texts = [as_text(ending) for ending in endings] if is_list(endings) else []  # type: ignore[attr-defined]
    if len(texts) != 4 or not as_text(context).strip() or as_text(answer).strip() not in ("0", "1", "2", "3"):
        raise InputError(
            f"{where}: a HellaSwag item has a context, an answer from 0 to 3 and four endings, but this has "
            f"the answer {shown(answer)} and {len(texts)}. Give the official JSON Lines or the six-line export."
        )
    return Item(as_text(context), tuple(texts), int(as_text(answer)))
