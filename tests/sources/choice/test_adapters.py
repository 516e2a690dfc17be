"""Adapters on a model: PEFT's own output is the oracle."""

import json
import shutil

import pandas as pd
import peft
import pytest
import torch

import calibrant
from calibrant.core.errors import InputError, NotApplicable
from calibrant.engine.choices import choice_of
from calibrant.engine.request import request_of
from calibrant.engine.setup import check, encode
from calibrant.methods.scaling.temperature import Temperature
from calibrant.models import open_model
from calibrant.models.ensemble import open_ensemble
from calibrant.models.loading import weights
from tests.engine.conftest import reviews
from tests.models.support import TEXTS, close
from tests.tiny_models import (
    tiny_adapter,
    tiny_classifier,
    tiny_module,
    tiny_peft,
    tiny_tokenizer,
)

VAL = reviews(24, 0)
QUICK = {"val": VAL, "detector": "none"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_classifier(tmp_path_factory.mktemp("base") / "bert")


@pytest.fixture(scope="module")
def adapter(base):
    return tiny_adapter(base.parent / "lora", base)


def row_by_row(module, family="bert"):
    tokenizer = tiny_tokenizer(family)
    with torch.no_grad():
        return torch.cat([module(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS.texts])


def encoded(model, **options):
    return open_model(model, **options).encode(TEXTS, cache=False).encoded


def probabilities(predictor):
    return torch.tensor(predictor.predict(TEXTS.texts).filter(like="p_").to_numpy())


@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("distilbert", "lora", {}),
        ("gpt2", "lora", {"use_rslora": True}),
        ("llama", "vera", {"save_projection": False}),
        ("bert", "lora", {"task_type": None, "target_modules": ["query", "classifier"], "bias": "all"}),
    ],
)
def test_the_adapter_equals_peft_and_the_head_is_found(tmp_path, family, kind, settings):
    folder = tiny_classifier(tmp_path / "base", family)
    wrapped = tiny_peft(tiny_module(family), kind, **settings)
    wrapped.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    expected = row_by_row(wrapped, family)
    assert (expected - row_by_row(tiny_module(family), family)).abs().max() > 0.01

    state = torch.get_rng_state()
    stored, held = open_model(folder, adapter=tmp_path / "adapter"), open_model(wrapped, tokenizer=folder)
    assert torch.equal(state, torch.get_rng_state())
    assert stored.fingerprint == held.fingerprint
    for model in (stored, held):
        rows = model.encode(TEXTS, cache=False).encoded
        close(rows.logits, expected)
        close(rows.design() @ model.head.T, expected)
        assert model.layer_names == ("embeddings", "1", "2")
        with model.interior(TEXTS) as inside:
            layers = [
                m for m in inside.module.modules() if isinstance(m, peft.tuners.tuners_utils.BaseTunerLayer)
            ]
        assert layers and not any(layer.merged for layer in layers)


def test_the_users_models_stay_as_they_were(tmp_path, base):
    module = tiny_module()
    before = weights.fingerprint(module), repr(module)
    folder = tiny_adapter(tmp_path, base, bias="all")
    close(encoded(module, adapter=folder, tokenizer=base).logits, encoded(folder).logits)
    assert (weights.fingerprint(module), repr(module)) == before


def test_a_base_without_a_head_takes_the_adapters_and_is_refused_otherwise(tmp_path, base):
    bare = tmp_path / "bare"
    tiny_module().bert.save_pretrained(bare)
    tiny_tokenizer().save_pretrained(bare)
    module = tiny_module(labels=4, seed=1)
    module.bert.load_state_dict(tiny_module().bert.state_dict())
    wrapped = tiny_peft(module)
    wrapped.save_pretrained(tmp_path / "headed")
    first, second = (open_model(bare, adapter=tmp_path / "headed") for _ in range(2))
    close(first.encode(TEXTS).encoded.logits, row_by_row(wrapped))
    assert first.fingerprint == second.fingerprint
    with pytest.raises(InputError, match=r"classifier\.bias.*would be random"):
        open_model(bare, adapter=tiny_adapter(tmp_path / "headless", base, task_type=None))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"hidden_size": 8}),
        ("bert", {"num_hidden_layers": 1}),
        ("bert", {"num_hidden_layers": 3}),
        ("gpt2", {}),
    ],
)
def test_a_wrong_base_is_refused(tmp_path, adapter, family, settings):
    with pytest.raises(InputError, match=r"does not fit.*trained on"):
        open_model(tiny_classifier(tmp_path, family, **settings), adapter=adapter)


def test_unusable_adapters_are_refused(tmp_path, base, adapter):
    copy = shutil.copytree(adapter, tmp_path / "copy")
    config = json.loads((copy / "adapter_config.json").read_text())

    def refused(message, **changes):
        (copy / "adapter_config.json").write_text(json.dumps(config | changes))
        with pytest.raises(InputError, match=message):
            open_model(copy)

    refused("'IA3'.*only LoRA and VeRA", peft_type="IA3")
    refused("'ALORA'", alora_invocation_tokens=[5])
    refused("base model.*not found.*--adapter", base_model_name_or_path=str(tmp_path / "gone"))
    (copy / "adapter_model.safetensors").write_bytes(b"cut")
    refused("damaged")
    (copy / "adapter_model.safetensors").rename(copy / "adapter_model.bin")
    refused("pickled")
    with pytest.raises(InputError, match="has an adapter already"):
        open_model(adapter, adapter=adapter)
    with pytest.raises(InputError, match=r"no adapter_config\.json"):
        open_model(base, adapter=base)


def test_a_predictor_finds_checks_and_can_hold_its_adapters(tmp_path, base, adapter):
    home = tmp_path / "home"
    shutil.copytree(base, home / "bert")
    shutil.copytree(adapter, home / "one")
    other = tiny_adapter(tmp_path / "two", home / "bert", seed=1)
    fitted = calibrant.fit(home / "bert", "deep-ensemble", adapter=home / "one", member=other, **QUICK)
    expected = probabilities(fitted)
    fitted.save(tmp_path / "light")
    fitted.save(tmp_path / "whole", include_model=True)
    assert len(list((tmp_path / "whole").glob("*/model.safetensors"))) == 1
    moved = home.rename(tmp_path / "moved")

    close(probabilities(calibrant.load(tmp_path / "whole")), expected)
    again = calibrant.load(tmp_path / "light", model=moved / "bert", adapter=moved / "one")
    close(probabilities(again), expected)
    with pytest.raises(InputError, match=r"adapter is no longer.*--adapter"):
        calibrant.load(tmp_path / "light", model=moved / "bert")
    with pytest.raises(InputError, match="does not have the adapter"):
        calibrant.load(tmp_path / "light", model=moved / "bert", adapter=other)


def test_a_peft_model_in_memory_is_saved_whole_or_passed_again(tmp_path, base):
    wrapped = tiny_peft(tiny_module(), init_lora_weights="pissa")
    fitted = calibrant.fit(wrapped, "temperature", tokenizer=base, **QUICK)
    fitted.save(tmp_path / "whole", include_model=True)
    fitted.save(tmp_path / "light")
    close(probabilities(calibrant.load(tmp_path / "whole")), probabilities(fitted))
    close(
        probabilities(calibrant.load(tmp_path / "light", model=wrapped, tokenizer=base)),
        probabilities(fitted),
    )
    with torch.no_grad():
        next(p for name, p in wrapped.named_parameters() if "lora_B" in name).add_(1)
    with pytest.raises(InputError, match="have changed"):
        fitted.predict(["late"])


def test_members_share_the_base_and_keep_their_own_outputs(tmp_path, base, adapter):
    other = tiny_adapter(tmp_path, base, seed=1, bias="all")
    first, second = open_ensemble(base, adapter, [other], None, {})
    close(second.encode(TEXTS, cache=False).encoded.logits, encoded(other).logits)
    close(first.encode(TEXTS, cache=False).encoded.logits, encoded(adapter).logits)
    places = []
    for model in (first, second):
        with model.interior(TEXTS) as inside:
            places.append(inside.module.bert.encoder.layer[0].attention.self.query.weight.data_ptr())
    assert places[0] == places[1]


def test_finetunes_merged_model_gives_its_adapter_back(tmp_path, base):
    run, train = tmp_path / "run", reviews(12, 1)
    options = {"lora": True, "head": "pooled", "epochs": 2, "learning_rate": 0.02}
    calibrant.finetune(base, train=train, val=VAL[:6], out=run, **options)
    merged = open_model(run)
    assert merged.adapter is None
    expected = merged.encode(TEXTS).encoded.logits
    for model, adapter in ((run / "adapter", None), (base, run)):
        opened = open_model(model, adapter=adapter)
        close(opened.encode(TEXTS, cache=False).encoded.logits, expected, 1e-4)
        assert opened.label_names == merged.label_names
    with pytest.raises(InputError, match="The model was trained"):
        calibrant.fit(base, "map", adapter=run, holdout=train, set_coverage=0.5, **QUICK)


def test_a_merged_model_is_unmerged_only_when_a_method_needs_it(tmp_path):
    run, wrapped = tmp_path / "run", tiny_peft(tiny_module("gpt2"))
    expected = row_by_row(wrapped, "gpt2").double().softmax(1)
    wrapped.save_pretrained(run / "adapter", save_embedding_layers=False)
    wrapped.merge_and_unload().save_pretrained(run)
    tiny_tokenizer("gpt2").save_pretrained(run)
    (run / "training.json").write_text("{}")
    request = request_of({"model": run, "val": VAL})
    assert request.for_methods([choice_of("stack")]).loading.adapter is None
    assert request.for_methods([choice_of("tfb")]).loading.adapter == run / "adapter"

    fitted = calibrant.fit(run, "map", adapter=run / "adapter", **QUICK)
    fitted.save(tmp_path / "whole", include_model=True)
    fitted.save(tmp_path / "light")
    moved = run.rename(tmp_path / "moved")
    close(probabilities(calibrant.load(tmp_path / "whole")), expected)
    close(probabilities(calibrant.load(tmp_path / "light", model=moved)), expected)


def test_methods_refuse_before_any_row_is_encoded(base, monkeypatch):
    def refuse(self, runner, sample):
        raise NotApplicable(f"Not for {len(sample)} rows.")

    monkeypatch.setattr(Temperature, "check", refuse)
    monkeypatch.delattr("calibrant.models.Model.encode")
    with pytest.raises(InputError, match="Not for 8 rows"):
        calibrant.compare(base, val=VAL, select="temperature")
    with pytest.raises(NotApplicable, match=r"needs a LoRA adapter.*--adapter"):
        calibrant.fit(base, "tfb", val=VAL)


def test_unlabelled_rows_reach_methods_without_labels_or_holdout_rows(tmp_path, adapter):
    holdout = reviews(10, 2)
    pool = pd.concat([reviews(5, 3), holdout[:2]]).assign(label="nonsense")
    other = tiny_classifier(tmp_path / "another")
    request = request_of(
        {"model": other, "adapter": adapter, "val": VAL, "holdout": holdout, "unlabelled": pool}
    )
    setup = encode(check(request, needs_test=False), lambda *_: None)
    assert setup.problem.unlabelled.texts == list(pool.text[:5])
    assert setup.problem.runner.adapter == str(adapter)
    assert any("Left out of unlabelled: 2 rows" in warning for warning in setup.warnings)
    assert any("was trained on" in warning for warning in setup.warnings)
    with pytest.raises(InputError, match="No such file"):
        calibrant.compare(tmp_path, val=VAL, unlabelled=tmp_path / "absent.csv")
