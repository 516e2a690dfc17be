import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from transformers import AutoModel

from calibrant.core.cache import cache_folder
from calibrant.models import TextInputs, cache, open_model
from calibrant.models.embedding import open_embedder
from calibrant.models.pooled import mean_state
from tests.models.support import TEXTS, Wired, close, noise, rows, seeded
from tests.tiny_models import tiny_classifier, tiny_tokenizer


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(cache, "SHARD_ROWS", 3)


def shards():
    return sorted(cache_folder().rglob("*.safetensors"))


def same(a, b):
    close((a.logits, a.features, a.layers), (b.logits, b.features, b.layers), 0)


def test_a_second_run_computes_nothing_even_from_a_moved_folder(folder_of, tmp_path):
    cold = open_model(folder_of("bert"), max_length=10).encode(TEXTS)
    warm = open_model(shutil.copytree(folder_of("bert"), tmp_path / "moved"), max_length=10).encode(TEXTS)
    assert (cold.computed, warm.computed, cold.truncated, warm.truncated) == (7, 0, 4, 4)
    assert warm.seconds == cold.seconds > 0
    same(warm.encoded, cold.encoded)


def test_whatever_changes_the_result_changes_the_key(folder_of, tmp_path):
    folder, cased = folder_of("bert"), tiny_tokenizer()
    cased.backend_tokenizer.normalizer = None
    model = open_model(folder)
    model.encode(TEXTS)
    others = [
        open_model(folder, max_length=8),
        open_model(folder, tokenizer=cased),
        open_model(folder, layers=["2"]),
        open_model(tiny_classifier(tmp_path / "weights", seed=1)),
        open_model(tiny_classifier(tmp_path / "config", hidden_act="relu")),
    ]
    assert [other.encode(TEXTS).computed for other in others] == [7] * 5
    assert model.encode(TextInputs([*TEXTS.texts[:6], "new"])).computed == 1
    assert model.encode(TextInputs(TEXTS.texts, TEXTS.texts)).computed == 7


def test_edited_code_around_the_same_weights_is_noticed():
    x, parts = rows(noise(5, 4)), seeded(lambda: {"first": nn.Linear(4, 4), "out": nn.Linear(4, 2)})
    relu, tanh = (Wired(lambda m, x, f=f: m.out(f(m.first(x))), **parts) for f in (torch.relu, torch.tanh))
    assert [open_model(module).encode(x).computed for module in (relu, relu, tanh)] == [5, 0, 5]


def test_a_killed_run_resumes(folder_of):
    def interrupt(what, done, total):
        if done > 3:
            raise KeyboardInterrupt

    model = open_model(folder_of("bert"))
    with pytest.raises(KeyboardInterrupt):
        model.encode(TEXTS, progress=interrupt)
    resumed = model.encode(TEXTS)
    assert resumed.computed == 4
    same(resumed.encoded, model.encode(TEXTS, cache=False).encoded)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-5], lambda b: b[:-1] + bytes([b[-1] ^ 1]), lambda b: b[::-1]]
)
def test_a_damaged_shard_is_recomputed_and_replaced(folder_of, damage):
    model, texts = open_model(folder_of("bert")), TEXTS.take(range(6))
    cold = model.encode(texts)
    shards()[0].write_bytes(damage(shards()[0].read_bytes()))
    repaired = model.encode(texts)
    assert (repaired.computed, model.encode(texts).computed) == (3, 0)
    same(repaired.encoded, cold.encoded)


def test_runs_share_the_cache(folder_of):
    models = [open_model(folder_of("bert")) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda model: model.encode(TEXTS).encoded, models)
    for other in others:
        same(other, first)
    assert len([path for path in cache_folder().rglob("*") if path.is_file()]) == 3


def test_an_unwritable_cache_costs_only_a_recompute(folder_of, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CALIBRANT_CACHE", str(tmp_path / "file"))
    model = open_model(folder_of("bert"))
    assert [model.encode(TEXTS).computed for _ in range(2)] == [7, 7]


def test_the_cache_can_be_left_out(folder_of):
    assert open_model(folder_of("bert")).encode(TEXTS, cache=False).computed == 7
    assert shards() == []


def test_each_way_of_pooling_has_its_own_entries(folder_of):
    def first_state(states, real):
        return states[:, 0]

    backbone, rows = AutoModel.from_pretrained(folder_of("bert")), TextInputs(["w1 w2 w3"])
    mean, first = (open_embedder(backbone, pool=pool) for pool in (mean_state, first_state))
    assert mean.settings != first.settings
    assert not torch.allclose(mean.encode(rows).encoded.logits, first.encode(rows).encoded.logits)
