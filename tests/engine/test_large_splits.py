"""Pooled states that are too large for memory go to disk, and no result changes."""

import errno
import os

import pandas as pd
import pytest
import torch

import calibrant
from calibrant.core import spill
from calibrant.core.cache import cache_folder
from calibrant.methods import sharpness
from tests.models.support import noise, seeded


@pytest.fixture
def small_memory(monkeypatch):
    monkeypatch.setattr(spill, "MOST_BYTES_IN_MEMORY", 400)


def test_states_on_disk_read_back_through_any_choice_of_rows(small_memory):
    expected = {"a": noise(50, 3), "b": noise(50, 5, seed=1)}
    states = spill.empty_states({"a": 3, "b": 5}, 50, torch.float32)
    for name, values in expected.items():
        states[name][:20], states[name][20:] = values[:20], values[20:]
    many, few = torch.arange(49, 9, -1), slice(3, 8)
    on_disk = spill.take_states(states, many)
    in_memory = spill.take_states(on_disk, few)
    assert isinstance(on_disk, spill.Spilled) and isinstance(in_memory, dict)
    for name, values in expected.items():
        assert torch.equal(on_disk[name], values[many]) and torch.equal(in_memory[name], values[many][few])
    assert not any(cache_folder().iterdir())


def test_a_full_disk_leaves_the_states_in_memory(small_memory, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    assert isinstance(spill.empty_states({"a": 3}, 50, torch.float32), dict)


def test_a_comparison_is_the_same_with_its_states_on_disk(monkeypatch):
    nn = torch.nn
    model = seeded(
        lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3))
    )
    x = noise(400, 4)
    y = x[:, :3].argmax(1)
    # Train and val overlap, so train loses rows after it is encoded.
    splits = {"train": (x[:210], y[:210]), "val": (x[200:300], y[200:300]), "test": (x[300:], y[300:])}
    expected = calibrant.compare(model, **splits, methods="stack").predictions("stack")
    monkeypatch.setattr(spill, "MOST_BYTES_IN_MEMORY", 400)
    result = calibrant.compare(model, **splits, methods="stack")
    assert isinstance(result._contest.setup.problem.train.layers, spill.Spilled)
    pd.testing.assert_frame_equal(result.predictions("stack"), expected)


def test_draws_that_are_too_many_to_keep_give_the_same_fit(monkeypatch):
    model, x = seeded(lambda: torch.nn.Linear(4, 3)), noise(300, 4)
    y = x[:, :3].argmax(1)
    splits = {"train": (x[:100], y[:100]), "val": (x[100:200], y[100:200]), "test": (x[200:], y[200:])}
    kept = calibrant.compare(model, **splits, methods="swag")
    monkeypatch.setattr(sharpness, "_MOST_KEPT", 0)
    monkeypatch.setattr(sharpness, "_ROWS_AT_ONCE", 32)
    recomputed = calibrant.compare(model, **splits, methods="swag")
    for split in ("val", "test"):
        pd.testing.assert_frame_equal(recomputed.predictions("swag", split), kept.predictions("swag", split))
