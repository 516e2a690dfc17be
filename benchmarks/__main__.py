"""Run the benchmarks.

    python -m benchmarks                     # the usual parts
    python -m benchmarks speed.laplace audits    # a part, and a whole group
    python -m benchmarks all

Each part runs in a process of its own and leaves its tables in runs/bench/PART.md. A part that has that file is
not run again, so a stopped run resumes. One that lacks a library, a file or a model is skipped, with the reason.
"""

import os
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks.common import WORK
from benchmarks.common.data import lacking
from benchmarks.parts import PARTS, USUAL, Part


def chosen(words: list[str]) -> list[str]:
    names = []
    for word in words or USUAL:
        found = [name for name in PARTS if word in ("all", name, name.partition(".")[0])]
        if not found:
            sys.exit(f"There is no part {word!r}. Choose `all`, a group, or from {', '.join(PARTS)}.")
        names += found
    return list(dict.fromkeys(names))


def installed(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def obstacle(part: Part) -> str:
    """Why the part cannot run here, or nothing."""
    if absent := [library for library in part.libraries if not installed(library)]:
        return f"It needs {', '.join(absent)}, which `make bench` installs."
    return lacking(part.needs)


def run(name: str, tables: Path) -> bool:
    printed = []
    for arguments in PARTS[name].runs:
        words = [WORK / name if word == "OUT" else word for word in arguments.split()]
        command = [sys.executable, "-W", "ignore", "-m", f"benchmarks.{name}", *words]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        printed.append(done.stdout)
        print(done.stdout, flush=True)
        if done.returncode:
            print(f"Failed with status {done.returncode}.")
            return False
    if "Skipped" not in (text := "\n".join(printed)):  # A table with a row left out is made again.
        tables.write_text(text, encoding="utf-8")
    return True


def main(words: list[str]) -> int:
    if {"-h", "--help"} & set(words):
        print(__doc__, *PARTS, sep="\n")
        return 0
    names, passed = chosen(words), True
    WORK.mkdir(parents=True, exist_ok=True)
    os.environ["CALIBRANT_CACHE"] = str(WORK / "cache")
    libraries = {"torch", "transformers", "scikit-learn"}.union(*(PARTS[name].libraries for name in names))
    print(
        f"{os.cpu_count()} cores; " + ", ".join(f"{x} {installed(x) or 'absent'}" for x in sorted(libraries))
    )
    for name in names:
        print(f"\n## {name}\n", flush=True)
        if (tables := WORK / f"{name}.md").exists():
            print(tables.read_text(encoding="utf-8"))
        elif reason := obstacle(PARTS[name]):
            print(f"Skipped. {reason}")
        else:
            passed &= run(name, tables)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
