"""The two reference comparisons, each on an empty cache, with its time and peak memory.

python benchmarks/reference.py banking77|goemotions OUT
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from public_data import SHARED

COMMANDS = {
    "banking77": "models/banking77-minilm --train data/banking77/split-train.csv "
    "--val data/banking77/split-val.csv --test data/banking77/test.csv",
    "goemotions": "models/goemotions-minilm --train data/goemotions/train.tsv --val data/goemotions/dev.tsv "
    "--test data/goemotions/test.tsv --shift emoint=data/emoint/*.train.txt "
    "--label-map data/goemotions/ekman_mapping.json",
}


def main(name: str, out: Path) -> None:
    """Set CALIBRANT_CACHE to a new folder to keep the encodings for later runs."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "calibrant", "compare", *COMMANDS[name].split(), "--out", str(out)]
        subprocess.run(command, cwd=SHARED, env={"CALIBRANT_CACHE": cache, **os.environ}, check=True)
    results = json.loads((out / "results.json").read_text(encoding="utf-8"))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{results['encoded_rows']:,} rows encoded; seconds: {results['seconds']}; peak {peak / 1e9:.2f} GB"
    )
    for method, entry in results["methods"].items():
        if "r_hat" in (found := entry.get("diagnostics", {})):
            print(f"{method}: R-hat {found['r_hat']:.3f}, effective sample size {found['ess']:.0f}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve())
