"""Keep transformers and the hub's client off the terminal."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LOADING = threading.RLock()  # transformers keeps its logging and loading state in globals


@contextmanager
def quiet() -> Iterator[None]:
    """Hide their progress bars and reports, then put their settings back."""
    from huggingface_hub import logging as client
    from transformers.utils import logging

    with _LOADING:
        levels = {library: library.get_verbosity() for library in (logging, client)}
        bars = logging.is_progress_bar_enabled()
        for library in levels:
            library.set_verbosity(logging.CRITICAL)
        if bars:
            logging.disable_progress_bar()
        try:
            yield
        finally:
            for library, level in levels.items():
                library.set_verbosity(level)
            if bars:
                logging.enable_progress_bar()
