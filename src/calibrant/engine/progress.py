"""A progress bar on standard error, where someone is watching."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from calibrant.core.encoded import Progress, no_progress
from calibrant.core.launch import is_follower


@contextmanager
def progress_bar() -> Iterator[Progress]:
    console = Console(stderr=True)
    if is_follower() or not (console.is_terminal or console.is_jupyter):
        yield no_progress
        return
    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.MofNCompleteColumn()
    with bars.Progress(*columns, bars.TimeRemainingColumn(), console=console, transient=True) as display:
        tasks: dict[str, bars.TaskID] = {}

        def report(what: str, done: int, total: int) -> None:
            if what not in tasks:
                tasks[what] = display.add_task(what)
            display.update(tasks[what], completed=done, total=total or None)

        yield report
