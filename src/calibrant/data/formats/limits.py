"""Limits on what a file may hold. They lie far above real data, and stop a bad file from using all memory."""

from pathlib import Path
from typing import Any

from calibrant.core.errors import InputError

CELL_CHARACTERS = 50_000_000
NESTING = 100
FREE_BYTES = 2**29
"""A compressed file may unpack to this, or to `EXPANSION` times its own size if that is more."""
EXPANSION = 300


def cell_too_long(where: str) -> InputError:
    return InputError(
        f"{where}: a cell has over {CELL_CHARACTERS:,} characters. Shorten it, or close the quote that opens it."
    )


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: lists or objects are nested over {NESTING} deep. Flatten them.")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING):
        parts = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [item for part in parts for item in part if isinstance(item, dict | list)]):
            return False
    return True


def check_unpacked(path: Path, unpacked: int) -> None:
    if unpacked > FREE_BYTES and unpacked > EXPANSION * path.stat().st_size:
        raise InputError(
            f"{path} unpacks to over {FREE_BYTES // 2**20:,} MiB and over {EXPANSION} times its size. If that is "
            "as it should be, save it without compression."
        )
