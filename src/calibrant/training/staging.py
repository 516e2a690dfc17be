"""Put the files that safetensors, tokenizers and Transformers write into a run's folder, each one whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from calibrant.core.files import move_in, scratch
from calibrant.models.loading.writing import as_os_error


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. If the block succeeds, its files are flushed to the disk and move into `folder`.

    Nothing loads a folder without its config.json, so that moves last. The libraries' own temporary files stay
    inside the staging folder, which the next run removes if this one is killed.
    """
    with scratch(folder) as staging:
        with as_os_error(folder):
            yield staging
        files = [file for file in sorted(staging.rglob("*")) if file.is_file()]
        (ordinary := staging / ".ordinary").touch()
        for file in sorted(files, key=lambda file: file == staging / "config.json"):
            shutil.copymode(ordinary, file)  # safetensors lets only the owner read
            move_in(file, folder / file.relative_to(staging))
