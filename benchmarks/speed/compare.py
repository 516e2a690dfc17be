"""The two reference comparisons as a user runs them: a new process, an empty cache, the default methods."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.common import WORK
from benchmarks.common.data import DATA, reference
from benchmarks.common.timing import table, timed_process

EXTRA = {
    "banking77": [],
    "goemotions": [
        *("--shift", f"emoint={DATA}/emoint/*.train.txt"),
        *("--label-map", DATA / "goemotions/ekman_mapping.json"),
    ],
}


def cold_run(name: str, work: Path) -> dict[str, str]:
    files, out = reference(name), work / name
    splits = [word for split in ("train", "val", "test") for word in (f"--{split}", files[split])]
    command = [
        sys.executable,
        "-m",
        "calibrant",
        "compare",
        files["model"],
        *splits,
        *EXTRA[name],
        "--out",
        out,
    ]
    with tempfile.TemporaryDirectory(dir=work) as cache:
        whole, peak = timed_process(command, env=os.environ | {"CALIBRANT_CACHE": cache}, stdout=sys.stderr)
        shutil.copytree(cache, work / "cache", dirs_exist_ok=True)  # The later parts read the same rows.
    results = json.loads((out / "results.json").read_text(encoding="utf-8"))
    chains = [results["methods"][method]["diagnostics"] for method in ("sghmc", "sgld")]
    return {
        "Rows encoded": f"{results['encoded_rows']:,}",
        "Encoding": f"{results['seconds']['encode']:.0f} s",
        "Fitting all default methods, with their folds": f"{results['seconds']['fit']:.0f} s",
        "The whole command": f"{whole:.0f} s",
        "The whole against encoding": f"{whole / results['seconds']['encode']:.2f}×",
        "Peak memory": f"{peak:.1f} GB",
        "Largest R-hat: `sghmc`, `sgld`": ", ".join(f"{found['r_hat']:.3f}" for found in chains),
    }


def measure(work: Path) -> str:
    banking, emotions = (cold_run(name, work) for name in EXTRA)
    return table(["Cost", "Banking77", "GoEmotions"], ([key, banking[key], emotions[key]] for key in banking))


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    print(measure(WORK))
