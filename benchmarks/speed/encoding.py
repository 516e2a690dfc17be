"""Encoding GoEmotions, beside the Transformers pipeline and the model's matrix multiplies alone.

The contestants take turns on each shard of train texts. calibrant also keeps the features and seven pooled
states, and writes them to an empty cache.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
import torch
import transformers

from benchmarks.common import WORK
from benchmarks.common.data import reference
from benchmarks.common.timing import ratio, require, table, timed
from calibrant.models import open_model
from calibrant.models.cache import SHARD_ROWS
from calibrant.models.inputs import TextInputs

ROUNDS = 5
PRODUCT_ROWS = 2048  # tokens in each of the bare products
FLOORS = {"Matrix multiplies alone, by `torch.mm`": False, "The same by oneDNN, on packed weights": True}


def piped(pipeline: transformers.Pipeline, batch_size: int, *, sort: bool = False) -> Callable:
    def run(texts: list[str]) -> torch.Tensor:
        order = list(range(len(texts)))
        if sort:
            lengths = [len(ids) for ids in pipeline.tokenizer(texts)["input_ids"]]
            order.sort(key=lengths.__getitem__)
        answers = pipeline([texts[i] for i in order], batch_size=batch_size, top_k=None, truncation=True)
        scores = pd.DataFrame([{entry["label"]: entry["score"] for entry in row} for row in answers], order)
        return torch.tensor(scores.sort_index()[list(pipeline.model.config.id2label.values())].to_numpy())

    return run


@torch.inference_mode()
def multiply(blocks: torch.nn.Module, tokens: int, packed: bool) -> float:
    """The seconds of the linear layers' products for this many tokens, with no padding, bias or attention."""
    weights = [layer.weight for layer in blocks.modules() if isinstance(layer, torch.nn.Linear)]
    widths = {size for weight in weights for size in weight.shape}
    inputs, outputs = ({width: torch.randn(PRODUCT_ROWS, width) for width in widths} for _ in range(2))
    if packed:
        weights = [torch.ops.mkldnn._reorder_linear_weight(weight, PRODUCT_ROWS) for weight in weights]
    began = time.perf_counter()
    for start in range(0, tokens, PRODUCT_ROWS):
        rows = min(PRODUCT_ROWS, tokens - start)
        for weight in weights:
            if packed:
                torch.ops.mkldnn._linear_pointwise(
                    inputs[weight.shape[1]][:rows], weight, None, "none", [], ""
                )
            else:
                torch.mm(inputs[weight.shape[1]][:rows], weight.T, out=outputs[len(weight)][:rows])
    return time.perf_counter() - began


def measure(work: Path) -> str:
    files = reference("goemotions")
    texts = pd.read_csv(files["train"], sep="\t", header=None)[0].tolist()
    model = open_model(files["model"], device="cpu")
    pipeline = transformers.pipeline(
        "text-classification", str(files["model"]), device="cpu", dtype=torch.float32
    )
    peers = {
        "Pipeline, batch 64": piped(pipeline, 64),
        "Pipeline at its best: sorted by tokens, batch 32": piped(pipeline, 32, sort=True),
        "Pipeline at its defaults": piped(pipeline, 1),
    }

    def encode(shard: list[str]) -> torch.Tensor:
        with tempfile.TemporaryDirectory(dir=work) as os.environ["CALIBRANT_CACHE"]:
            return model.encode(TextInputs(shard)).encoded.logits.sigmoid()

    for run in (encode, *peers.values()):
        run(texts[-128:])
    seconds: dict[str, list[float]] = {name: [] for name in ("calibrant", *FLOORS, *peers)}
    largest = 0.0
    for start in range(0, ROUNDS * SHARD_ROWS, SHARD_ROWS):
        shard = texts[start : start + SHARD_ROWS]
        tokens = sum(map(len, pipeline.tokenizer(shard, truncation=True)["input_ids"]))
        bare = partial(multiply, pipeline.model.bert.encoder, tokens)
        before = {name: bare(packed) for name, packed in FLOORS.items()}
        probabilities, spent = timed(encode, shard)
        seconds["calibrant"].append(spent)
        for name, packed in FLOORS.items():
            seconds[name].append((before[name] + bare(packed)) / 2)
        for name, run in peers.items():
            if start and name.endswith("defaults"):  # It is slow, and far from any other.
                continue
            answers, spent = timed(run, shard)
            seconds[name].append(spent)
            largest = max(largest, (answers - probabilities).abs().max().item())
    require(largest < 1e-4, f"The pipeline's probabilities differ from calibrant's by {largest:.1e}.")
    ours = seconds["calibrant"]
    floor = min((seconds[name] for name in FLOORS), key=sum)
    rows = [
        [name, f"{statistics.median(own):.1f}", ratio(own, ours[: len(own)])] for name, own in seconds.items()
    ]
    return (
        table([f"{SHARD_ROWS:,} texts", "Seconds", "Against calibrant"], rows)
        + f"\n\ncalibrant takes {ratio(ours, floor)} the time of the faster multiplies. "
        f"No probability differs by more than {largest:.0e}."
    )


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    print(measure(WORK))
