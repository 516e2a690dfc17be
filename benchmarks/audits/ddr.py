"""The simulation of Chakrabortty et al. (2019): DDR's error and coverage, beside three other lassos.

python -m benchmarks.audits.ddr OUT  # resumes from OUT/ddr.jsonl
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LassoCV

from calibrant import DDRLasso

ROWS = 1000
DESIGNS = ("linear", "quadratic", "single-index")
REPLICATES = {50: 60, 500: 15}
ALPHA = np.array([1, -1, 0.5, -0.5, 0.5]) / np.sqrt(5)
BETA = np.array([1, 1, 1, -1, -1, 0.5, 0.5, -0.5, -0.5, -0.5])


def truth(design, x):
    """The propensity, the mean outcome, and the intercept of its best linear fit. The slopes are BETA."""
    logit, mean, intercept = 0.5 + x[:, :5] @ ALPHA, 1 + x[:, :10] @ BETA, 1.0
    if design == "quadratic":
        logit = logit + x[:, :2] ** 2 @ [0.25, -0.25]
        mean, intercept = mean + x[:, :5] ** 2 @ [1, -1, 0.5, 0.5, -0.5], 1.5
    elif design == "single-index":
        logit = logit + 0.2 * (logit - 0.5) ** 2
        mean, intercept = mean + 0.3 * (mean - 1) ** 2, 1 + 0.3 * BETA @ BETA
    return expit(logit).clip(0.1, 0.9), mean, intercept


def replicate(case):
    size, design, seed = case
    rng = np.random.default_rng([size, DESIGNS.index(design), seed])
    x = rng.normal(size=(ROWS, size))
    chance, mean, intercept = truth(design, x)
    y, seen, slopes = mean + rng.normal(size=ROWS), rng.random(ROWS) < chance, np.pad(BETA, (0, size - 10))
    ddr = DDRLasso(propensity_model=design, outcome_model=design).fit(x, np.where(seen, y, np.nan))
    targets = {
        "oracle": (x, mean + seen * (y - mean) / chance),
        "full": (x, y),
        "complete": (x[seen], y[seen]),
    }
    fits = {name: LassoCV(cv=5, alphas=20, eps=0.01).fit(*data) for name, data in targets.items()}
    low, high = ddr.intervals_.T
    covered = (low <= slopes) & (slopes <= high)
    return dict(zip(("features", "design", "seed"), case, strict=True)) | {
        **{
            name: np.hypot(fit.intercept_ - intercept, np.linalg.norm(fit.coef_ - slopes))
            for name, fit in ({"ddr": ddr} | fits).items()
        },
        "coverage": covered.mean(),
        "zero": covered[10:].mean(),
        "non-zero": covered[:10].mean(),
        "length": np.mean(high - low),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    log = parser.parse_args().out / "ddr.jsonl"
    log.parent.mkdir(parents=True, exist_ok=True)
    log.touch()
    done = {tuple(json.loads(line).values())[:3] for line in log.read_text().splitlines()}
    cases = [
        (size, design, seed) for size, n in REPLICATES.items() for design in DESIGNS for seed in range(n)
    ]
    with ProcessPoolExecutor(2) as pool, log.open("a") as file:
        for found in pool.map(replicate, [case for case in cases if case not in done]):
            print(json.dumps(found), file=file, flush=True)
    table = pd.read_json(log, lines=True).drop(columns="seed").eval("gain = complete - ddr")
    groups = table.groupby(["features", "design"])
    print(
        groups.mean().round(3).to_string(), "\nStandard errors:", groups.sem().round(3).to_string(), sep="\n"
    )
