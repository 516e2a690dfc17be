"""From random weights to a comparison, with the tiny preset.

    python -m benchmarks.training.pretrain [--out runs/pretrain]

The model is pre-trained on the corpus, fine-tuned on Banking77, and compared on its test file.
"""

import argparse
import time
from pathlib import Path

import calibrant
from benchmarks.common.data import DATA


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/pretrain"))
    arguments = parser.parse_args()
    banking, out = DATA / "banking77", arguments.out
    splits = {"train": banking / "split-train.csv", "val": banking / "split-val.csv"}

    def report(result: calibrant.Result) -> None:
        print(f"{result.verdict} [{time.process_time():.0f} s of CPU time so far]", flush=True)

    report(calibrant.pretrain(corpus=DATA / "corpus", out=out / "lm"))
    report(
        calibrant.finetune(out / "lm", **splits, head="pooled", learning_rate=1e-3, out=out / "classifier")
    )
    methods, test = "temperature,vector,laplace", banking / "test.csv"
    result = calibrant.compare(out / "classifier", **splits, test=test, methods=methods, out=out / "compare")
    report(result)
    print(result.table[["nll", "accuracy", "ece"]])


if __name__ == "__main__":
    main()
