"""Small problems whose truth is known."""

import numpy as np
import pandas as pd
import torch

from calibrant.methods.fusion.kernel import FusionRows


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def logit(x):
    return 8 * x[:, 0] + 3 * torch.sin(3 * x[:, 1])


def points(count, seed, size=2):
    return torch.randn(count, size, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) / 2


def labelled(gold, cheap, flips=0.2, seed=0, size=2):
    """Gold labels follow `logit`. Cheap ones are gold ones with a share flipped."""
    x, generator = points(gold + cheap, seed, size), torch.Generator().manual_seed(seed + 1000)
    y = torch.rand(len(x), generator=generator) < logit(x).sigmoid()
    is_gold = torch.arange(len(x)) < gold
    y ^= ~is_gold & (torch.rand(len(x), generator=generator) < flips)
    return FusionRows(x, y[:, None].double(), is_gold, torch.arange(len(x)))


def table(count, seed, flips=0.0, labels=("no", "yes")):
    """Each class owns a wedge of the plane. The columns have very different scales."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 2))
    wedge = ((np.arctan2(x[:, 1], x[:, 0]) / np.pi + 1) / 2 * len(labels)).astype(int)
    wedge = (wedge + (rng.random(count) < flips) * rng.integers(1, len(labels), count)) % len(labels)
    return pd.DataFrame({"width": x[:, 0] * 1000, "height": x[:, 1] + 5, "label": np.array(labels)[wedge]})
