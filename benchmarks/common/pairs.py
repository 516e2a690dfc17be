"""The six pairs of model and data set on which the selected method meets the peers."""

from pathlib import Path

import torch

import calibrant
from benchmarks.common.data import (
    BANKING77,
    CLINC150,
    GOEMOTIONS,
    MINILM,
    SST2_MODEL,
    VADER,
    clinc150,
    rated,
    reference,
    sst2,
)
from calibrant.core.encoded import no_progress
from calibrant.engine.request import request_of
from calibrant.engine.setup import Setup, check, encode

# Each pair's title, and what it needs.
PAIRS = {
    "banking77": ("MiniLM, Banking77", BANKING77),
    "goemotions": ("MiniLM, GoEmotions", GOEMOTIONS),
    "clinc150": ("MiniLM, CLINC150", (CLINC150, MINILM)),
    "sst2": ("DistilBERT SST-2, SST-2", ("data/sst2", SST2_MODEL)),
    "reviews": ("DistilBERT SST-2, product reviews", (VADER, SST2_MODEL)),
    "tweets": ("DistilBERT SST-2, tweets", (VADER, SST2_MODEL)),
}


def pair(name: str, work: Path) -> dict[str, object]:
    """Arguments for `compare`. The CLINC150 model is fine-tuned into `work`, unless it is there already."""
    if name in ("banking77", "goemotions"):
        return reference(name)
    if name == "clinc150":
        splits = {split: rows for split, rows in clinc150().items() if not split.startswith("oos")}
        if not (work / "clinc150-minilm/results.json").exists():
            calibrant.finetune(
                MINILM,
                train=splits["train"],
                val=splits["val"],
                out=work / "clinc150-minilm",
                epochs=2,
                learning_rate=4e-4,
                freeze_embeddings=True,
                keep_last=True,
            )
        return {"model": work / "clinc150-minilm", **splits}
    if name == "sst2":
        return {"model": SST2_MODEL, **sst2()}
    return {"model": SST2_MODEL, **rated({"reviews": "amazonReviewSnippets", "tweets": "tweets"}[name])}


def encoded(name: str, work: Path) -> Setup:
    """The rows as `compare` lays them out and encodes them, for the peers to use too."""
    return encode(check(request_of(pair(name, work)), needs_test=True), no_progress)


def head_module(head: torch.Tensor) -> torch.nn.Module:
    """A model that is only this (outputs, features + 1) head. laplace-torch refuses one of a single module."""
    layer = torch.nn.Linear(head.shape[1] - 1, len(head))
    layer.load_state_dict({"weight": head[:, :-1], "bias": head[:, -1]})
    return torch.nn.Sequential(torch.nn.Identity(), layer).eval()
