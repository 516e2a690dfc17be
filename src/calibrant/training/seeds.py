"""Randomness that depends on where a run is, and never on how it got there.

So a checkpoint needs no generator state, and the number of processes changes no draw.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*place: int | str) -> int:
    """A seed for this place in a run, such as (seed, "epoch", 3)."""
    return int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:7])


def generator(*place: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(*place))


@contextmanager
def seeded(device: torch.device, *place: int | str) -> Iterator[None]:
    """Dropout and initialisers take no generator, so lend them torch's own, and put it back after."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
        torch.default_generator.manual_seed(derive(*place))
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(derive(*place))
        elif others:
            torch.get_device_module(device).manual_seed(derive(*place))
        yield
