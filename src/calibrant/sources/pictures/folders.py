"""A folder of pictures, a pattern or a list of them, as a table of paths."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from calibrant.core.errors import InputError
from calibrant.data import Table
from calibrant.data.cells import counted, listed
from calibrant.data.formats.arrow import saved_files
from calibrant.data.table import Origin
from calibrant.sources.rows import Labels

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif"),
)
_NOTES = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".yaml", ".yml", ".aae")
_LITTER = ("thumbs.db", "desktop.ini", "__macosx")


def list_pictures(data: Any, labels: Labels) -> Table | None:
    """None for anything else, such as a table. A picture's label is the name of its folder."""
    if not isinstance(data, str | os.PathLike):
        return None
    root = Path(os.path.expanduser(data))  # noqa: PTH111
    if os.path.isdir(root):  # noqa: PTH112
        if saved_files(root):
            return None
        files = list(_walk(root, frozenset()))
        classes = [parts[0] if len(parts := file.relative_to(root).parts) > 1 else "" for file in files]
    else:
        matches = [str(root)] if os.path.isfile(root) else glob.glob(str(root), recursive=True)  # noqa: PTH113, PTH207
        files = [file for file in map(Path, sorted(matches)) if file.is_file() and not _is_litter(file)]
        if not any(file.suffix.lower() in SUFFIXES for file in files):
            return None
        classes = [file.absolute().parent.name for file in files]
        classes = classes if len(set(classes)) > 1 or labels == "required" else [""] * len(files)
    notes = [str(file) for file in files if file.suffix.lower() in _NOTES]
    rows = [(str(f), name) for f, name in zip(files, classes, strict=True) if f.suffix.lower() not in _NOTES]
    if not rows:
        raise InputError(f"{data} holds no pictures. Give a folder of them, or a table of their paths.")
    frame = pd.DataFrame(rows, columns=["path", "label"], dtype=object)
    if labels == "none" or (labels == "optional" and not frame["label"].any()):
        frame = frame[["path"]]
    elif loose := [path for path, name in rows if not name]:
        raise InputError(
            f"{loose[0]} is in no class's folder. Put each picture in a folder that is named after its label, or "
            "give a table of paths and labels."
        )
    left_out = f"Left out, as they are not pictures: {counted(len(notes), 'file')}, {_ends(notes)}."
    origin = Origin(str(data), "pictures", "picture", warnings=(left_out,) * bool(notes))
    return Table.of(origin, frame, range(1, len(frame) + 1))


def _ends(paths: list[str]) -> str:
    return listed(["/".join(Path(path).parts[-2:]) for path in paths], 5)


def _is_litter(path: Path) -> bool:
    return path.name.startswith(".") or path.name.lower() in _LITTER


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Links are followed, unless they lead back up."""
    if folder.resolve() in above:
        return
    try:
        entries = sorted(entry for entry in folder.iterdir() if not _is_litter(entry))
    except OSError as error:
        raise InputError(
            f"Cannot read the folder {folder}: {error.strerror}. Check its permissions."
        ) from error
    for entry in entries:
        yield from _walk(entry, above | {folder.resolve()}) if entry.is_dir() else [entry]
