"""How long the commands that only print take."""

import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.common.timing import table, timed_process

RUNS = 15


def measure() -> str:
    rows = []
    for argument in ("--help", "methods"):
        command = [Path(sys.executable).with_name("calibrant"), argument]
        seconds = [timed_process(command, stdout=subprocess.DEVNULL)[0] for _ in range(RUNS + 1)][1:]
        rows.append([f"`calibrant {argument}`", f"{statistics.median(seconds):.2f}", f"{max(seconds):.2f}"])
    return table(["Command", "Median, s", "Slowest, s"], rows)


if __name__ == "__main__":
    print(measure())
