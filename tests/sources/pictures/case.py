"""Small models of pictures, and pictures whose colour tells their class."""

import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image

import calibrant
from tests.sources.cases import RULES, Job

LABELS = ("red", "green", "blue")


def processor(**settings):
    return transformers.ViTImageProcessorPil(**{"size": {"height": 8, "width": 8}} | settings)


def network(kind=transformers.ViTForImageClassification, labels=LABELS, **settings):
    """Its weights come from NumPy, so that they are the same in every release of PyTorch."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(
        image_size=8, patch_size=4, id2label=dict(enumerate(labels)), **sizes | settings
    )
    model, random = kind(config).eval(), np.random.RandomState(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" not in name:
                weight.copy_(torch.tensor(random.normal(0, 0.3, weight.shape)))
    return model


def saved(folder, model=None, **settings):
    (model or network()).save_pretrained(folder)
    processor(**settings).save_pretrained(folder)
    return folder


def images(count, seed):
    random = np.random.RandomState(seed)
    classes = np.arange(count) % 3
    values = random.randint(0, 140, (count, 1, 1, 3)) + random.randint(0, 16, (count, 12, 10, 3))
    values += 100 * np.eye(3, dtype=int)[classes][:, None, None]
    return [Image.fromarray(one.astype(np.uint8)) for one in values], [LABELS[at] for at in classes]


def written(folder, count, seed):
    """A folder for each class. Gives the paths and labels."""
    rows = []
    for number, (image, label) in enumerate(zip(*images(count, seed), strict=True)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        image.save(path := folder / label / f"{number:03}.png")
        rows.append((str(path), label))
    return pd.DataFrame(rows, columns=["path", "label"])


def job(folder, model, method):
    written(folder / "val", 120, 0)
    test, model = written(folder / "test", 45, 1), saved(folder / "model", model)
    return Job(
        calibrant.compare(model, val=folder / "val", test=test, methods=method, select=method, **RULES), test
    )


CASES = {
    "pictures-source": lambda folder: job(folder, network(), "stack"),
    "picture-embedder-source": lambda folder: job(folder, network(transformers.ViTModel), "laplace"),
}
