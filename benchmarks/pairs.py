"""The six pairs of model and data set on which the selected method meets the peers."""

from pathlib import Path

from public_data import SST2_MODEL, clinc150, rated, reference, sst2

import calibrant

PAIRS = {
    "banking77": "MiniLM, Banking77",
    "goemotions": "MiniLM, GoEmotions",
    "clinc150": "MiniLM, CLINC150",
    "sst2": "DistilBERT SST-2, SST-2",
    "reviews": "DistilBERT SST-2, product reviews",
    "tweets": "DistilBERT SST-2, tweets",
}


def pair(name: str, work: Path) -> dict[str, object]:
    """Arguments for `compare`. The CLINC150 model is fine-tuned into `work`, unless it is there already."""
    if name in ("banking77", "goemotions"):
        return reference(name)
    if name == "clinc150":
        splits = {split: rows for split, rows in clinc150().items() if not split.startswith("oos")}
        if not (work / "clinc150-minilm/results.json").exists():
            calibrant.finetune(
                "sentence-transformers/all-MiniLM-L6-v2",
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
