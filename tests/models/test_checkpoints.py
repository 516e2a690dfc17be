"""What transformers and PEFT do with a checkpoint's files unless they are stopped."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from calibrant.core.errors import InputError
from calibrant.models import open_model
from calibrant.models.ensemble import adapter_warnings
from calibrant.models.loading import huggingface
from tests.models.support import TEXTS, close
from tests.tiny_models import tiny_adapter, tiny_module, tiny_peft, tiny_tokenizer


@pytest.fixture
def folder(folder_of, tmp_path):
    return shutil.copytree(folder_of("bert"), tmp_path / "model")


def edit(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def logits(model, **options):
    return open_model(model, **options).encode(TEXTS, cache=False).encoded.logits


def test_sharded_weights_are_the_same_model_and_a_lost_shard_is_named(folder, tmp_path):
    tiny_module().save_pretrained(sharded := tmp_path / "sharded", max_shard_size="8KB")
    tiny_tokenizer().save_pretrained(sharded)
    assert open_model(sharded).fingerprint == open_model(folder).fingerprint
    (lost := max(sharded.glob("model-*"))).unlink()
    with pytest.raises(InputError, match=lost.name):
        open_model(sharded)


@pytest.mark.parametrize("named_by", ["config", "index", "adapter"])
def test_a_pickle_beside_safetensors_is_refused(folder, named_by):
    state = load_file(folder / "model.safetensors")
    torch.save(state, folder / "adapter_model.bin")
    if named_by == "config":
        edit(folder / "config.json", transformers_weights="adapter_model.bin")
    elif named_by == "index":
        (folder / "model.safetensors").rename(folder / "unused.safetensors")
        index = {"metadata": {}, "weight_map": dict.fromkeys(state, "adapter_model.bin")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(InputError, match=r"adapter_model\.bin, and pickled weights are never loaded"):
        open_model(folder)


@pytest.mark.parametrize(
    ("family", "kernel"), [("bert", "owner/name"), ("clip", {"text_config": "owner/name"})]
)
def test_an_attention_kernel_on_the_hub_needs_trust(tmp_path, family, kernel):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, "attn_implementation": kernel}))
    with pytest.raises(InputError, match="trust_remote_code"):
        huggingface.load_config(str(tmp_path), trust_remote_code=False)
    assert huggingface.load_config(str(tmp_path), trust_remote_code=True).model_type == family


def test_a_model_that_asks_for_attention_maps_can_be_saved(folder, tmp_path):
    edit(folder / "config.json", output_attentions=True)
    open_model(folder).save(tmp_path / "saved")
    close(logits(tmp_path / "saved"), logits(folder))


def test_an_adapter_beside_a_whole_model_runs_but_is_not_saved_in_its_place(folder, tmp_path):
    adapter = tiny_adapter(tmp_path / "adapter", folder, task_type=None)
    expected = logits(folder, adapter=adapter)
    shutil.copytree(adapter, folder, dirs_exist_ok=True)
    close(logits(folder), expected)
    module = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    with pytest.raises(InputError, match="adapter alone"):
        huggingface.save_weights(module, tmp_path / "saved")


def test_an_adapter_beside_a_model_does_not_hide_an_untrained_head(folder):
    tiny_adapter(folder, folder, task_type=None)
    tiny_module().bert.save_pretrained(folder)
    with pytest.raises(InputError, match=r"classifier\.weight random"):
        open_model(folder)


def test_an_adapter_that_changes_its_base_at_random_has_one_fingerprint(folder, tmp_path):
    adapter, found = tiny_adapter(tmp_path / "adapter", folder, init_lora_weights="pissa_niter_1"), set()
    for seed in range(2):
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            found.add(open_model(adapter).fingerprint)
    assert len(found) == 1


def test_stored_vera_projections_are_used_rather_than_drawn_again(folder, tmp_path):
    wrapped = tiny_peft(tiny_module(), "vera")
    wrapped.base_model.vera_A["default"].neg_()
    wrapped.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    close(logits(folder, adapter=tmp_path / "adapter"), logits(wrapped, tokenizer=folder))


def test_an_adapter_warns_of_settings_that_are_not_followed(folder, tmp_path):
    adapter = tiny_adapter(tmp_path / "adapter", folder)
    edit(adapter / "adapter_config.json", revision="v2", unused_novelty=None)
    model = open_model(adapter)
    assert adapter_warnings([model]) == []
    edit(adapter / "adapter_config.json", novel_scaling=2)
    (setting,) = adapter_warnings([model])
    assert "sets novel_scaling, which" in setting
