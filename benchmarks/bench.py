"""calibrant beside the other libraries, in one run.

    make bench                        # every part
    make bench PARTS="laplace sghmc"

Each part runs in a process of its own and leaves its tables in runs/bench/PART.md. A part that has that file is
not run again, so a stopped run resumes. docs/benchmarks.md explains the tables.
"""

import importlib
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

PARTS = ("startup", "encoding", "compare", "laplace", "sghmc", "quality")
LIBRARIES = ("torch", "transformers", "laplace-torch", "posteriors", "probmetrics", "scikit-learn")
WORK = Path(os.environ.get("BENCH_OUT", "runs/bench")).resolve()


def run_part(name: str) -> None:
    os.environ["CALIBRANT_CACHE"] = str(WORK / "cache")
    tables = importlib.import_module(f"bench_{name}").measure(WORK)
    (WORK / f"{name}.md").write_text(tables + "\n", encoding="utf-8")


def main(parts: list[str]) -> None:
    if unknown := set(parts) - set(PARTS):
        sys.exit(f"There is no part {unknown.pop()!r}. Choose from {', '.join(PARTS)}.")
    WORK.mkdir(parents=True, exist_ok=True)
    print(f"{os.cpu_count()} cores; " + ", ".join(f"{name} {version(name)}" for name in LIBRARIES))
    for name in parts or PARTS:
        print(f"\n## {name}\n", flush=True)
        if not (WORK / f"{name}.md").exists():
            subprocess.run([sys.executable, "-W", "ignore", __file__, "--part", name], check=True)
        print((WORK / f"{name}.md").read_text(encoding="utf-8"), flush=True)


if __name__ == "__main__":
    run_part(sys.argv[2]) if sys.argv[1:2] == ["--part"] else main(sys.argv[1:])
