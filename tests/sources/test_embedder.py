"""A text model with no head."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import calibrant
from calibrant.sources.base import Run
from calibrant.sources.embedder.pooling import Pooling
from tests.sources.cases import tiny_embedder
from tests.storage.format_cases import FIXTURES, numbers
from tests.tiny_models import tiny_module, tiny_tokenizer
from tests.training.samples import rows

ORACLES = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1)),
}


@pytest.mark.parametrize("mode", ORACLES)
def test_pooling_ignores_padding_on_either_side(mode):
    states, real = numbers(24, 0).view(2, 4, 3), torch.tensor([[1.0, 1, 1, 0], [0, 0, 1, 1]])
    expected = [ORACLES[mode](row[kept > 0].numpy()) for row, kept in zip(states, real, strict=True)]
    np.testing.assert_allclose(Pooling((mode,))(states, real), expected, atol=1e-6)


def described(folder, *kinds):
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))
    for kind in kinds:
        (folder / kind).mkdir()
    return folder


def test_the_embedding_is_the_one_that_the_models_files_describe(tmp_path):
    folder = described(tiny_embedder(tmp_path / "model"), "Transformer", "Pooling", "Dense", "Normalize")
    (folder / "Pooling/config.json").write_text(
        '{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}'
    )
    (folder / "Dense/config.json").write_text('{"activation_function": "torch.nn.modules.activation.Tanh"}')
    save_file(
        {"linear.weight": (weight := numbers(8 * 16, 1).view(8, 16))}, folder / "Dense/model.safetensors"
    )
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 12}')
    calibrant.fit(folder, "map", val=rows(90)).save(tmp_path / "saved", include_model=True)
    source, test = calibrant.load(tmp_path / "saved").source, rows(3, 1)
    split = source.read(source.open(test, "test", "none", source.columns), "test", "none", source.columns)
    tokens = tiny_tokenizer()(
        list(test.text), truncation=True, max_length=12, padding=True, return_tensors="pt"
    )
    first = transformers.AutoModel.from_pretrained(folder)(**tokens).last_hidden_state[:, 0].detach()
    expected = torch.nn.functional.normalize((first @ weight.T).tanh())
    torch.testing.assert_close(source.encode(split, Run())[0].features.float(), expected, atol=1e-4, rtol=0)


def test_a_module_that_it_cannot_run_is_refused(tmp_path):
    with pytest.raises(calibrant.InputError, match="LSTM module"):
        calibrant.fit(described(tiny_embedder(tmp_path), "Transformer", "LSTM"), "map", val=rows(60))


@pytest.mark.parametrize("kind", ["binary", "multiclass", "multilabel", "regression"])
def test_the_head_learns_and_the_methods_run(kind, tmp_path):
    methods = {"laplace": {}, "stack": {}, "mc-dropout-full": {"draws": 2}, "laplace-blocks": {"draws": 2}}
    result = calibrant.compare(
        tiny_embedder(tmp_path), train=rows(200, 0, kind), val=rows(90, 1, kind), methods=methods
    )
    assert set(result.table.status) == {"ok"}
    assert result.table.nll["map"] < result.results["splits"]["test"]["base_rate_nll"]


def test_the_head_learns_from_no_row_of_val(tmp_path):
    folder, train = tiny_embedder(tmp_path), rows(120)
    first, second = (calibrant.fit(folder, "map", train=train, val=rows(40, seed)) for seed in (1, 2))
    assert torch.equal(first.source.weights, second.source.weights)


def test_a_label_with_few_rows_gets_no_weights(tmp_path):
    train = rows(120)
    train.loc[:1, "label"] = "dog"
    result = calibrant.compare(tiny_embedder(tmp_path), train=train, val=rows(60, 1), methods="map")
    assert not result.best.source.weights[result.best.labels.index("dog"), :-1].any()
    assert "Fewer than 5 train rows have the label 'dog'" in " ".join(result.warnings)


def bare():
    module = tiny_module().bert
    for place, weights in enumerate(module.parameters()):
        weights.data = numbers(weights.numel(), place).view_as(weights)
    return {"model": module, "tokenizer": tiny_tokenizer()}


def test_format_2_still_predicts_the_same():
    folder = FIXTURES / "format-2" / "embedder"
    found = calibrant.load(folder, **bare()).predict(rows(4, 1))["confidence"]
    np.testing.assert_allclose(found, json.loads((folder / "expected.json").read_text()), atol=1e-4)
