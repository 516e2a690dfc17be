"""Data, clocks, tables and small networks that the benchmarks share."""

import os
from pathlib import Path

WORK = Path(os.environ.get("BENCH_OUT", "runs/bench")).resolve()
