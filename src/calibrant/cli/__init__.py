"""Arguments in, text out. Commands import their work only when they run, so `--help` is quick."""

from calibrant.cli.app import main

__all__ = ["main"]
