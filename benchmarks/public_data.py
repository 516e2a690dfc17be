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


def product_reviews(seed: int = 0) -> dict[str, pd.DataFrame]:
    """VADER's Amazon snippets (Hutto and Gilbert 2014), less those rated within 0.05 of neutral."""
    path = DATA / "multifidelity/vader_ratings/amazonReviewSnippets_GroundTruth.txt"
    rows = _tabbed(path, ["id", "rating", "text"]).query("abs(rating) > 0.05").drop_duplicates("text")
    rows = rows.assign(label=(rows.rating > 0).astype(int))[["text", "label"]].sample(
        frac=1, random_state=seed
    )
    return {"val": rows[:600], "test": rows[600:1800]}


def clinc150() -> dict[str, pd.DataFrame]:
    """CLINC150 (Larson et al. 2019), the out-of-scope splits included."""
    splits = json.loads((DATA / "clinc150/data_full.json").read_text(encoding="utf-8"))
    return {name: pd.DataFrame(rows, columns=["text", "label"]) for name, rows in splits.items()}
