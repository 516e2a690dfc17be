"""A model on the hub is one commit's files, read as a folder's are."""

import json
import shutil

import pandas as pd
import pytest
import torch
import transformers
from safetensors.torch import load_file

import calibrant
from calibrant.core.errors import InputError
from calibrant.models import open_model
from calibrant.models.adapters.posterior import read_posterior
from calibrant.models.embedding import open_embedder
from calibrant.models.ensemble import adapter_warnings, open_ensemble
from calibrant.models.loading.hub import locate
from calibrant.models.qa.evidence import Asking
from calibrant.models.qa.opening import open_answerer
from calibrant.training.backbones import load_causal
from tests.models.mock_hub import serving
from tests.models.support import TEXTS, close
from tests.tiny_models import tiny_adapter, tiny_classifier, tiny_language_model, tiny_module, tiny_tokenizer

NAME = "owner/name"
LABELS = ("negative", "neutral", "positive")


def table(start, rows=30):
    numbers = range(start, start + rows)
    return pd.DataFrame(
        {"text": [f"{'abc'[n % 3]} {n}" for n in numbers], "label": [LABELS[n % 3] for n in numbers]}
    )


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "downloads") as served:
        yield served


def logits(model, **options):
    return open_model(model, **options).encode(TEXTS, cache=False).encoded.logits


def same_predictions(one, other):
    pd.testing.assert_frame_equal(one.predict(TEXTS.texts), other.predict(TEXTS.texts))


@pytest.mark.parametrize(
    "opener",
    [
        open_model,
        open_embedder,
        lambda name: open_answerer(name, Asking()),
        lambda name: load_causal(locate(name), trust_remote_code=False),
    ],
)
def test_pickled_weights_are_neither_fetched_nor_sent_for_conversion(hub, tmp_path, monkeypatch, opener):
    folder, asked = tiny_language_model(tmp_path / "model"), []
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    hub.upload(NAME, folder)
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *args, **_: asked.append(args))
    with pytest.raises(InputError, match=r"owner/name has no \.safetensors weights, and pickled"):
        opener(NAME)
    assert not asked and not any(".bin" in request or "POST" in request for request in hub.requests)


def test_only_the_weights_that_are_read_are_downloaded(hub, tmp_path, folder_of):
    tiny_module().save_pretrained(folder := tmp_path / "model", max_shard_size="8KB")
    tiny_tokenizer().save_pretrained(folder)
    for spare in ("consolidated.safetensors", "onnx/vocab.txt", "checkpoint-9/model.safetensors"):
        (folder / spare).parent.mkdir(exist_ok=True)
        (folder / spare).write_text("spare")
    hub.upload(NAME, folder)
    close(logits(NAME), logits(folder_of("bert")))
    assert not [
        request for request in hub.requests if any(word in request for word in ("cons", "onnx", "-9"))
    ]


def test_what_transformers_downloaded_opens_offline(hub, tmp_path, folder_of, monkeypatch):
    tiny_module().save_pretrained(folder := tmp_path / "model", max_shard_size="8KB")
    tiny_tokenizer().save_pretrained(folder)
    for unread in ("generation_config.json", "config_sentence_transformers.json"):
        (folder / unread).write_text("{}")
    hub.upload(NAME, folder)
    for kind in (transformers.AutoModelForSequenceClassification, transformers.AutoTokenizer):
        kind.from_pretrained(NAME)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    close(logits(NAME), logits(folder_of("bert")))


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "model.safetensors"])
def test_a_file_that_fails_to_download_is_an_error(hub, folder_of, file):
    hub.upload(NAME, folder_of("bert"))
    hub.failing[file] = 503
    with pytest.raises(InputError, match=r"owner/name from the Hugging Face hub: .*503"):
        open_model(NAME)
    hub.failing.clear()
    assert open_model(NAME).tokenizer_fingerprint == open_model(folder_of("bert")).tokenizer_fingerprint


def test_what_cannot_be_had_is_named(hub, folder_of):
    hub.upload(NAME, folder_of("bert"))
    hub.gated.add(NAME)
    for model, revision, message in [
        (NAME, None, "gated model. Ask for access"),
        (NAME, "v9", "no revision 'v9'"),
        ("owner/other", None, "shows no such model"),
        (folder_of("bert"), "main", "is a folder"),
        (tiny_module(), "main", "not given by name"),
    ]:
        with pytest.raises(InputError, match=message):
            open_model(model, revision=revision)


def test_a_predictor_keeps_its_commits_when_the_hub_moves_on(hub, tmp_path, folder_of, monkeypatch):
    base = folder_of("bert")
    commits = hub.upload(NAME, base), hub.upload("owner/lora", tiny_adapter(tmp_path / "lora", base))
    fitted = calibrant.fit(NAME, "temperature", adapter="owner/lora", val=table(0))
    fitted.save(tmp_path / "saved")
    assert all(commit in (tmp_path / "saved/predictor.json").read_text() for commit in commits)
    hub.upload(NAME, tiny_classifier(tmp_path / "later", seed=1))
    hub.upload("owner/lora", tiny_adapter(tmp_path / "lora", base, seed=1))
    shutil.rmtree(tmp_path / "downloads")
    same_predictions(calibrant.load(tmp_path / "saved"), fitted)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.requests.clear()
    same_predictions(calibrant.load(tmp_path / "saved"), fitted)
    assert not hub.requests


def test_a_revision_is_the_main_models_or_the_one_that_its_adapter_names(hub, tmp_path, folder_of):
    old, new = folder_of("bert"), tiny_classifier(tmp_path / "new", seed=1)
    hub.upload(NAME, old, "v1"), hub.upload(NAME, new), hub.upload("owner/member", new)
    opened = open_ensemble(NAME, None, ["owner/member"], None, {"revision": "v1"})
    assert [model.fingerprint for model in opened] == [
        open_model(folder).fingerprint for folder in (old, new)
    ]
    adapter = tiny_adapter(tmp_path / "lora", old)
    expected, file = logits(adapter), adapter / "adapter_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": NAME, "revision": "v1"})
    )
    hub.upload("owner/lora", adapter)
    close(logits("owner/lora"), expected)
    assert adapter_warnings([open_model(NAME, adapter=adapter)]) == []
    assert "at the revision v1" in adapter_warnings([open_model(NAME, adapter=adapter, revision="main")])[0]


def test_an_uploaded_ensemble_with_a_pooled_head_is_its_folder(hub, tmp_path, folder_of):
    hub.upload("owner/base", folder_of("bert"))
    run, options = tmp_path / "run", {"head": "pooled", "members": 2, "epochs": 1}
    trained = calibrant.finetune("owner/base", train=table(0), val=table(100), out=run, **options)
    assert trained.results["model"] == "owner/base"
    hub.upload(NAME, run)
    calibrant.fit(NAME, "deep-ensemble", val=table(200)).save(tmp_path / "saved")
    same_predictions(calibrant.load(tmp_path / "saved"), calibrant.fit(run, "deep-ensemble", val=table(200)))
    assert open_embedder(NAME).fingerprint == open_embedder(run).fingerprint


def test_an_uploaded_lora_run_brings_its_adapter_and_posterior(hub, tmp_path, folder_of):
    run, options = tmp_path / "run", {"lora_variant": "blob", "lora": True, "epochs": 1}
    calibrant.finetune(folder_of("bert"), train=table(0), val=table(100), out=run, **options)
    hub.upload(NAME, run)
    unmerged = open_model(NAME, adapter=NAME)
    assert unmerged.fingerprint == open_model(run, adapter=run).fingerprint
    assert read_posterior(unmerged.adapter.folder) is not None
    calibrant.fit(NAME, "blob", val=table(200)).save(tmp_path / "saved")
    same_predictions(calibrant.load(tmp_path / "saved"), calibrant.fit(run, "blob", val=table(200)))


def test_a_models_own_code_runs_only_if_trusted(hub, tmp_path, folder_of, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = shutil.copytree(folder_of("bert"), tmp_path / "model")
    (folder / "parts.py").write_text("from transformers import BertForSequenceClassification as Base\n")
    (folder / "own.py").write_text("from .parts import Base\n\n\nclass Own(Base):\n    pass\n")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForSequenceClassification": "own.Own"}
    (folder / "config.json").write_text(json.dumps(config))
    hub.upload(NAME, folder)
    monkeypatch.setattr("transformers.AutoModelForSequenceClassification.register", lambda *_, **__: None)
    assert type(open_model(NAME)._original).__name__ != "Own"
    assert type(open_model(NAME, trust_remote_code=True)._original).__name__ == "Own"
