"""The models and splits of the single-pass benchmark. A split is a pair of inputs and targets."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
from sklearn.datasets import load_digits
from torch import Tensor

from benchmarks.common.data import DATA, SHARED
from benchmarks.quality.regression import trained_regressor

UCI = ("concrete", "energy", "power-plant", "wine-quality-red", "yacht")
Split = tuple[Any, Tensor]


@dataclass(frozen=True)
class Case:
    model: Any
    task: str
    train: Split
    val: Split
    test: Split
    draws: int = 30
    blocks: int = 2


def banking77() -> Case:
    """A random half of val and of test, since 30 draws of a row cost as much as 10 passes."""
    folder = SHARED / "models/banking77-minilm"
    ids = {name: index for index, name in transformers.AutoConfig.from_pretrained(folder).id2label.items()}
    train, *others = (
        pd.read_csv(DATA / f"banking77/{name}.csv") for name in ("split-train", "split-val", "test")
    )
    tables = train, *(table.sample(frac=0.5, random_state=0) for table in others)
    splits = ((table.text.tolist(), torch.tensor([ids[name] for name in table.category])) for table in tables)
    return Case(folder, "multiclass", *splits)


def gpt2(folder: str) -> Case:
    """Random subsets of GoEmotions, one block and 10 draws, so that it takes minutes on a CPU."""

    def split(name: str, rows: int) -> Split:
        table = pd.read_csv(DATA / f"goemotions/{name}.tsv", sep="\t", header=None)
        table, targets = table.sample(rows, random_state=0), torch.zeros(rows, 28)
        for row, labels in enumerate(table[1]):
            targets[row, [int(label) for label in labels.split(",")]] = 1
        return table[0].tolist(), targets

    return Case(
        folder, "multilabel", split("train", 200), split("dev", 200), split("test", 300), draws=10, blocks=1
    )


def digits(folder: Path) -> Case:
    """A ViT of 4 blocks, 48 wide, on the 16 patches of scikit-learn's digits. It is trained once, into `folder`."""
    data = load_digits()
    images, labels = torch.tensor(data.images).float()[:, None] / 8 - 1, torch.tensor(data.target)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    train, val, test = ((images[rows], labels[rows]) for rows in order.tensor_split([800, 1100]))
    if not folder.exists():
        torch.manual_seed(0)
        sizes = {"hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 96}
        shape = {"image_size": 8, "patch_size": 2, "num_channels": 1, "num_labels": 10}
        model = transformers.ViTForImageClassification(
            transformers.ViTConfig(**sizes, **shape, initializer_range=0.1)
        )
        optimiser, steps = torch.optim.AdamW(model.parameters(), 2e-3), 500
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=steps)
        for rows in torch.randint(len(train[1]), (steps, 32)):
            optimiser.zero_grad()
            model(train[0][rows], labels=train[1][rows]).loss.backward()
            optimiser.step()
            schedule.step()
        model.save_pretrained(folder)
    return Case(folder, "multiclass", train, val, test)


def uci(name: str) -> Case:
    """The split and the network of regression.py, so the NLL is in the target's own units."""
    network, splits = trained_regressor(name)
    return Case(network, "regression", *((x, y[:, None]) for x, y in splits.values()))
