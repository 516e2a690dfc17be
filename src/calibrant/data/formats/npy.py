"""NumPy's files: one array in `.npy`, or several in `.npz`."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pandas as pd

from calibrant.core.errors import InputError
from calibrant.data.cells import listed
from calibrant.data.formats.limits import check_unpacked
from calibrant.data.formats.opening import open_bytes
from calibrant.data.names import is_label_name
from calibrant.data.table import Origin, Table, chunk_frame

_CLASS_LISTS = ("classes", "classes_", "class_names", "label_names", "target_names")


def read_numpy(path: Path, chunk_rows: int) -> Iterator[Table]:
    """A lone matrix is a table with no header."""
    arrays = _load(path)
    if isinstance(arrays, np.ndarray) and arrays.dtype.names:
        arrays = {name: arrays[name] for name in arrays.dtype.names}
    elif isinstance(arrays, np.ndarray) and arrays.ndim == 1 and arrays.dtype.kind in "US":
        arrays = {"text": arrays}
    if isinstance(arrays, np.ndarray):
        frame = _frame(path, "the array", arrays).rename(columns=lambda index: str(index + 1))
    else:
        frame = _joined(path, arrays)
    yield from chunk_frame(Origin(str(path), "NumPy", header=isinstance(arrays, dict)), frame, chunk_rows)


def _load(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    with open_bytes(path) as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            if not isinstance(loaded, np.ndarray):
                check_unpacked(path, sum(member.file_size for member in loaded.zip.infolist()))
                arrays = {key: np.asarray(loaded[key]) for key in loaded}
                loaded = arrays["arr_0"] if list(arrays) == ["arr_0"] else arrays
        except InputError:
            raise
        except (ValueError, RuntimeError, MemoryError, SyntaxError, TokenError, zipfile.BadZipFile) as error:
            if "Object arrays" in str(error):
                raise InputError(
                    f"{path} holds Python objects, which only pickle can load, and pickle can run code. "
                    "Save arrays of numbers, and texts with .astype(str)."
                ) from error
            raise InputError(f"{path} is damaged or not a NumPy file. Save it again.") from error
    return loaded


def _frame(path: Path, name: str, array: np.ndarray) -> pd.DataFrame:
    if array.ndim not in (1, 2) or array.dtype.kind in "Vc":
        raise InputError(
            f"{path}: {name} is {array.dtype} of the shape {array.shape}. Save real numbers or texts, as (rows,) "
            "or (rows, columns)."
        )
    try:
        plain = np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    except UnicodeError as error:
        raise InputError(f"{path}: {name} holds bytes that are not UTF-8. Save it as str.") from error
    return pd.DataFrame(plain.astype(plain.dtype.newbyteorder("="), copy=False))


def _joined(path: Path, arrays: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """A matrix gives the columns `name_0`, `name_1` and so on, unless it holds labels."""
    arrays = {key: array for key, array in _named(arrays).items() if array.ndim}  # A scalar is no column.
    rows, classes = max(map(len, arrays.values()), default=0), list[Any]()
    for key in _CLASS_LISTS:
        if key in arrays and len(arrays[key]) < rows:
            classes = _frame(path, repr(key), arrays.pop(key))[0].tolist()
    if {len(array) for array in arrays.values()} != {rows}:
        sizes = listed([f"{key} {array.shape}" for key, array in arrays.items()]) or "no array"
        raise InputError(
            f"{path} is not one table: it holds {sizes}. Save one split, with arrays of equal length."
        )
    parts = []
    for key, array in arrays.items():
        part = _frame(path, repr(key), array)
        if part.shape[1] == 1:
            parts.append(part.set_axis([key], axis=1))
        elif is_label_name(key) and (array.dtype.kind != "f" or np.isin(array, (0, 1)).all()):
            parts.append(pd.DataFrame({key: part.to_numpy().tolist()}))
        else:
            names = classes if len(classes) == part.shape[1] else part.columns
            parts.append(part.set_axis([f"{key}_{name}" for name in names], axis=1))
    return pd.concat(parts, axis=1)


def _named(arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """`numpy.savez(file, scores, labels)` gives no names, but only the scores have fractions."""
    if list(arrays) != ["arr_0", "arr_1"]:
        return arrays
    names = [
        "score" if array.dtype.kind == "f" and (array % 1).any() else "label" for array in arrays.values()
    ]
    return dict(zip(names, arrays.values(), strict=True)) if names[0] != names[1] else arrays
