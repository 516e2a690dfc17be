"""Put the files that safetensors, tokenizers and Transformers write into a run's folder, each one whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from calibrant.models.writing import as_os_error


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. If the block succeeds, its files are flushed to the disk and move into `folder`.

    Nothing loads a folder without its config.json, so that moves last. The libraries' own temporary files stay
    inside the staging folder, which the next run removes if this one is killed.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".", suffix=".partial") as name:
        staging = Path(name)
        with as_os_error(folder):
            yield staging
        files = [file for file in sorted(staging.rglob("*")) if file.is_file()]
        (ordinary := staging / ".ordinary").touch()
        for file in sorted(files, key=lambda file: file == staging / "config.json"):
            shutil.copymode(ordinary, file)  # safetensors lets only the owner read
            with file.open("r+b") as written:
                os.fsync(written.fileno())
            place = folder / file.relative_to(staging)
            place.parent.mkdir(parents=True, exist_ok=True)
            file.replace(place)
