"""Make the writers of safetensors and tokenizers behave as Python's own do."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def as_os_error(folder: Path) -> Iterator[None]:
    """safetensors and tokenizers report a full disk with errors of their own, which name no place."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"\((?:os error|Os \{ code:) (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(folder)) from error
        raise


def open_up_weights(config: Path) -> None:
    """Let whoever may read `config` read the weights beside it. safetensors lets only the owner."""
    for file in config.parent.glob("*.safetensors"):
        shutil.copymode(config, file)
