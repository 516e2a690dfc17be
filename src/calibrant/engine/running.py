"""What a command does around its work: check the output folder, show progress, and save the result."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

from calibrant.core.encoded import Progress
from calibrant.core.options import PathLike
from calibrant.engine.progress import progress_bar
from calibrant.engine.results import Result, check_output
from calibrant.models.running.processes import ALONE, Processes
from calibrant.storage.runs import RunFolder

R = TypeVar("R", bound=Result)


def run_and_save(
    command: str,
    out: PathLike | None,
    work: Callable[[Progress], R],
    processes: Processes = ALONE,
    run_files: Sequence[str] = (),
    *,
    predictor: bool = False,
) -> R:
    """Every process works, and only the main one writes. `run_files` are what a resumable run keeps in `out`."""
    with ExitStack() as stack:
        processes.on_main(lambda: check_output(out, command, predictor=predictor))
        if out is not None and run_files:
            processes.on_main(lambda: stack.enter_context(RunFolder(out, command, run_files).held()))
        with progress_bar() as progress:
            result = work(progress)
        if out is not None:
            processes.on_main(lambda: result.save(out))
    return result
