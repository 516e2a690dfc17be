"""Clocks and tables for the benchmarks."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any


def timed(run: Callable[..., Any], *args: Any, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return run(*args, **options), time.perf_counter() - start


def timed_process(command: Sequence[object], **options: Any) -> tuple[float, float]:
    """The seconds and the peak memory, in GB, of a command that must succeed."""
    start = time.perf_counter()
    process = subprocess.Popen([str(word) for word in command], **options)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def ratio(seconds: Sequence[float], base: Sequence[float]) -> str:
    """The median and range of each round's ratio, in which a change in the machine's speed cancels."""
    ratios = [mine / other for mine, other in zip(seconds, base, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def require(agrees: bool, disagreement: str) -> None:
    """Times mean nothing unless the answers agree."""
    if not agrees:
        sys.exit(disagreement)
