"""`audit errors` on Banking77's test rows, with labels kept more often where confidence is low.

python -m benchmarks.audits.errors OUT  # resumes from OUT/errors.jsonl
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

import calibrant
from benchmarks.common.data import DATA, SHARED

DRAWS = {"planted": 10, "null": 10, "real": 100}
WORD, SPOILED = "please", 0.5


def chance_of_label(confidence):
    """From 15% for the surest rows to all of the least sure. No working model has this form."""
    return 0.15 + 0.85 * (1 - confidence.rank(pct=True)) ** 3


def relabelled(kind, rows, labels, rng):
    """`planted` makes half of the rows with WORD wrong. `null` makes 7% wrong, whatever their text."""
    wrong = rows.prediction.map(dict(zip(labels, np.roll(labels, 1), strict=True)))
    if kind == "planted":
        has_word = rows.text.str.contains(rf"\b{WORD}\b", case=False)
        return rows.category.mask(has_word & (rng.random(len(rows)) < SPOILED), wrong)
    return rows.prediction.mask(rng.random(len(rows)) < 0.07, wrong) if kind == "null" else rows.category


def draw(out, case):
    (kind, seed), predictor, rows = case, fitted(), pd.read_parquet(out / "scored.parquet")
    rng = np.random.default_rng([list(DRAWS).index(kind), seed])
    labels = relabelled(kind, rows, predictor.labels, rng)
    kept = rng.random(len(rows)) < chance_of_label(rows.confidence)
    data = pd.DataFrame({"text": rows.text, "category": labels.where(kept)})
    results = calibrant.audit_errors(predictor, data, out=None if seed else out / kind).results
    errors = rows[[f"p_{label}" for label in predictor.labels]] - (
        labels.to_numpy(str)[:, None] == predictor.labels
    )
    truth = {"accuracy": np.mean(labels == rows.prediction), "brier": np.mean((errors**2).sum(axis=1))}
    found = [feature["name"] for feature in results["features"] if feature["significant"]]
    record = {
        "kind": kind,
        "seed": seed,
        "labelled": results["labelled"],
        "features": len(results["features"]),
    }
    record |= {"findings": len(found), "any finding": bool(found), "word found": WORD in found}
    for metric, value in truth.items():
        record[f"true {metric}"] = float(value)
        for key in ("estimates", "naive"):
            estimate = results[key][metric]
            record[f"{key} {metric}"] = estimate["value"]
            record[f"{key} {metric} width"] = estimate["high"] - estimate["low"]
            record[f"{key} {metric} covers"] = bool(estimate["low"] <= value <= estimate["high"])
    return record | {"seconds": results["seconds"]["fit"]}


@cache
def fitted():
    model, val = SHARED / "models/banking77-minilm", DATA / "banking77/split-val.csv"
    return calibrant.fit(model, "temperature", val=val, detector="none")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    (log := out / "errors.jsonl").touch()
    done = {tuple(json.loads(line).values())[:2] for line in log.read_text().splitlines()}
    if not (out / "scored.parquet").exists():
        calibrant.predict(fitted(), DATA / "banking77/test.csv", out=out / "scored.parquet")
    cases = [(kind, seed) for kind, count in DRAWS.items() for seed in range(count)]
    with ProcessPoolExecutor(2, get_context("spawn")) as pool, log.open("a") as file:
        for found in pool.map(partial(draw, out), [case for case in cases if case not in done]):
            print(json.dumps(found), file=file, flush=True)
    print(pd.read_json(log, lines=True).drop(columns="seed").groupby("kind").mean().round(4).T.to_string())
