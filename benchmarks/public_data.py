"""Splits of public data sets that have no ready-made files, as DataFrames with `text` and `label`."""

import csv
import json
from pathlib import Path

import pandas as pd

SHARED = Path(__file__).resolve().parents[2] / "shared"
DATA = SHARED / "data"
SST2_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def _tabbed(path: Path, names: list[str]) -> pd.DataFrame:
    return pd.read_csv(
        path, sep="\t", names=names, quoting=csv.QUOTE_NONE, encoding="utf-8-sig", keep_default_na=False
    )


def reference(name: str) -> dict[str, Path]:
    """The model and files of "banking77" or "goemotions", as arguments of `compare`."""
    files = {
        "banking77": ("split-train.csv", "split-val.csv", "test.csv"),
        "goemotions": ("train.tsv", "dev.tsv", "test.tsv"),
    }[name]
    splits = {split: DATA / name / file for split, file in zip(("train", "val", "test"), files, strict=True)}
    return {"model": SHARED / f"models/{name}-minilm", **splits}


def sst2() -> dict[str, pd.DataFrame]:
    """The whole sentences of SST-2 (Socher et al. 2013)."""
    lines = (DATA / "sst2/stsa.binary.train").read_text(encoding="utf-8").splitlines()
    train = pd.DataFrame([(line[2:], int(line[0])) for line in lines], columns=["text", "label"])
    files = {"val": "dev.tsv", "test": "test-labeled.tsv"}
    rest = {name: _tabbed(DATA / "sst2" / file, ["text", "label"])[1:] for name, file in files.items()}
    return {"train": train} | {name: rows.astype({"label": int}) for name, rows in rest.items()}


def rated(source: str, seed: int = 0) -> dict[str, pd.DataFrame]:
    """VADER's "amazonReviewSnippets" or "tweets" (Hutto and Gilbert 2014), less those within 0.05 of neutral."""
    path = DATA / f"multifidelity/vader_ratings/{source}_GroundTruth.txt"
    rows = _tabbed(path, ["id", "rating", "text"]).query("abs(rating) > 0.05").drop_duplicates("text")
    rows = rows.assign(label=(rows.rating > 0).astype(int))[["text", "label"]].sample(
        frac=1, random_state=seed
    )
    return {"val": rows[:600], "test": rows[600:1800]}


def clinc150() -> dict[str, pd.DataFrame]:
    """CLINC150 (Larson et al. 2019), the out-of-scope splits included."""
    splits = json.loads((DATA / "clinc150/data_full.json").read_text(encoding="utf-8"))
    return {name: pd.DataFrame(rows, columns=["text", "label"]) for name, rows in splits.items()}
