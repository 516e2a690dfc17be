"""Gradient boosting on UCI tables, and a headless model of pictures on scikit-learn's digits, with the defaults.

python -m benchmarks.quality.other_models [tables] [pictures]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier

import calibrant
from benchmarks.common import WORK
from benchmarks.common.data import DATA


def boosted(name: str) -> calibrant.Comparison:
    """Half of the distinct rows train the model, and val and test have a quarter each."""
    rows = pd.read_csv(DATA / f"uci_classification/{name}.tsv.gz", sep="\t").drop_duplicates()
    rows, half = rows.sample(frac=1, random_state=0), len(rows) // 2
    model = HistGradientBoostingClassifier(random_state=0)
    model.fit(rows[:half].drop(columns="target"), rows["target"][:half])
    return calibrant.compare(model, val=rows[half::2], test=rows[half + 1 :: 2])


def write_digits(folder: Path) -> Path:
    digits = load_digits()
    for place, row in enumerate(np.random.RandomState(0).permutation(len(digits.target))[:450]):
        file = folder / ("val" if place < 300 else "test") / str(digits.target[row]) / f"{row}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 - digits.images[row] * 255 / 16).astype(np.uint8)).save(file)
    return folder


def show(name: str, result: calibrant.Comparison) -> None:
    before, after = (result.results["methods"][m]["metrics"]["test"] for m in ("map", result.selected))
    cells = [f"{before[key]['value']:.3f} → {after[key]['value']:.3f}" for key in ("nll", "ece", "accuracy")]
    print(
        f"| {name} | {result.results['splits']['test']['rows']:,} | {result.selected} | {' | '.join(cells)} |"
    )


if __name__ == "__main__":
    wanted = sys.argv[1:] or ["tables", "pictures"]
    print("| Set | Test rows | Selected | NLL | ECE | Accuracy |")
    for name in ("german", "spambase", "satimage") if "tables" in wanted else ():
        show(name, boosted(name))
    if "pictures" in wanted:
        folder = write_digits(WORK / "digits")
        show("digits", calibrant.compare("facebook/dinov2-small", val=folder / "val", test=folder / "test"))
