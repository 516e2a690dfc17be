"""Text for the terminal. What users wrote is never markup, and never a control sequence."""

import logging
from pathlib import Path

from calibrant.core.launch import is_follower


def say(message: str, style: str = "") -> None:
    """One line on standard error, from the main process if there are several."""
    if not is_follower():
        shout(message, style)


def shout(message: str, style: str = "") -> None:
    """One line on standard error, from any process."""
    from rich.console import Console
    from rich.text import Text

    from calibrant.report.formats import printable  # Its package imports Matplotlib.

    Console(stderr=True).print(Text(printable(message), style), soft_wrap=True)


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"Warning: {record.getMessage()}", "yellow")
        else:
            say(record.getMessage(), "dim")


def show(result: object, out: Path | None) -> None:
    """A command's summary on standard output, and where the rest is."""
    from rich.console import Console

    if is_follower():
        return
    Console().print(result)
    if out is None:
        return
    say(f"Report: {out / 'report.html'}")
    if (out / "predictor").is_dir():
        say(f"Predictor: {out / 'predictor'}")
