"""Clocks and tables for the benchmarks."""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any


def timed(run: Callable[..., Any], *args: Any, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return run(*args, **options), time.perf_counter() - start


def in_turns(
    contestants: Mapping[str, Callable[[Any], object]], given: Any, rounds: int, clock: Callable[[], float]
) -> dict[str, list[float]]:
    """Each contestant's seconds in each round. They take turns, so a change in the machine's speed hits all."""
    seconds: dict[str, list[float]] = {label: [] for label in contestants}
    for label, run in [*contestants.items()] * rounds:
        start = clock()
        run(given)
        seconds[label].append(clock() - start)
    return seconds


def timed_process(command: Sequence[object], **options: Any) -> tuple[float, float]:
    """The seconds and the peak memory, in GB, of a command that must succeed.

    A process inherits its parent's peak, so a small one, this file as a script, starts the command.
    """
    with tempfile.NamedTemporaryFile("r") as figures:
        subprocess.run([sys.executable, __file__, figures.name, *map(str, command)], check=True, **options)
        seconds, peak = map(float, figures.read().split())
    return seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def ratio(seconds: Sequence[float], base: Sequence[float]) -> str:
    """The median and range of each round's ratio, in which a change in the machine's speed cancels."""
    ratios = [mine / other for mine, other in zip(seconds, base, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def interval(estimate: Mapping[str, float], style: str = ".4f") -> str:
    if estimate["value"] is None or estimate["low"] is None:
        return "n/a"
    return "{} ({} to {})".format(*(format(estimate[key], style) for key in ("value", "low", "high")))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def require(agrees: bool, disagreement: str) -> None:
    """Times mean nothing unless the answers agree."""
    if not agrees:
        sys.exit(disagreement)


if __name__ == "__main__":
    spent = timed(subprocess.run, sys.argv[2:], check=True)[1]
    Path(sys.argv[1]).write_text(f"{spent} {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss}")
