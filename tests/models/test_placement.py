"""Precisions, quantised weights and device maps."""

import json

import accelerate
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import calibrant
from calibrant.core.errors import InputError
from calibrant.models import open_model
from calibrant.models.embedding import open_embedder
from calibrant.models.loading import weights
from calibrant.models.qa.evidence import Asking
from calibrant.models.qa.opening import open_answerer
from calibrant.sources.references import ModelReference
from tests.models.support import TEXTS, close
from tests.tiny_models import tiny_language_model, tiny_module, tiny_tokenizer

VAL = pd.DataFrame({"text": [f"text {n}" for n in range(30)], "label": [n % 3 for n in range(30)]})


def logits(model, **options):
    return open_model(model, **options).encode(TEXTS, cache=False).encoded.logits


def checkpoint(folder, module):
    module.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_a_half_precision_checkpoint_runs_in_float32_on_a_cpu(tmp_path, half):
    folder = checkpoint(tmp_path, tiny_module().to(half))
    exact = logits(tiny_module().to(half).float(), tokenizer=folder)
    close(logits(folder, device="cpu"), exact)
    assert not torch.allclose(logits(folder, device="cpu", dtype="auto"), exact, atol=1e-4)
    opened = [open_model(folder, device="cpu", dtype=dtype) for dtype in (None, "auto", "float64")]
    assert len({model.fingerprint for model in opened}) == 1
    assert len({json.dumps(model.settings, default=str) for model in opened}) == 3


def test_every_opener_widens_and_takes_a_dtype(tmp_path):
    folder = tiny_language_model(tmp_path, dtype="bfloat16")
    for opener in (open_embedder, lambda *args, **options: open_answerer(*args, Asking(), **options)):
        found = [opener(folder, device="cpu", dtype=dtype).dtype for dtype in (None, "auto", "float16")]
        assert found == ["float32", "bfloat16", "float16"]
    with pytest.raises(InputError, match="dtype"):
        open_model(folder, dtype="int8")


def test_a_model_in_memory_keeps_its_precision_and_is_converted_only_as_a_copy():
    module = tiny_module().bfloat16()
    assert open_model(module, device="cpu").dtype == "bfloat16"
    assert open_model(module, dtype="float32")._network.dtype == torch.float32
    assert {weight.dtype for weight in module.parameters()} == {torch.bfloat16}


def test_rotary_frequencies_are_not_rounded():
    narrow = weights.place(tiny_module("llama"), None, "bfloat16", from_files=False).module
    assert (narrow.score.weight.dtype, narrow.model.rotary_emb.inv_freq.dtype) == (
        torch.bfloat16,
        torch.float32,
    )


def test_a_predictor_runs_as_it_was_fitted(tmp_path):
    folder = checkpoint(tmp_path / "model", tiny_module().bfloat16())
    fitted = {
        dtype: calibrant.fit(folder, "map", val=VAL, device="cpu", dtype=dtype)
        for dtype in (None, "bfloat16")
    }
    for dtype, predictor in fitted.items():
        predictor.save(tmp_path / str(dtype), include_model=True)
        loaded = calibrant.load(tmp_path / str(dtype), device="cpu")
        pd.testing.assert_frame_equal(loaded.predict(TEXTS.texts), predictor.predict(TEXTS.texts))


def test_a_record_that_names_no_precision_means_the_models_own(tmp_path):
    folder = checkpoint(tmp_path, tiny_module().bfloat16())
    released = ModelReference("name", str(folder), False, "", None, None)
    assert open_model(folder, device="cpu", dtype=released.dtype).dtype == "bfloat16"


class Packed(nn.Parameter):
    """As the Int8Params of bitsandbytes: integers, with their scale in an attribute."""


class Quantised(nn.Linear):
    def __init__(self, layer):
        super().__init__(layer.in_features, layer.out_features)
        scale = layer.weight.detach().abs().max() / 127
        self.weight = Packed((layer.weight.detach() / scale).round().to(torch.int8), requires_grad=False)
        self.weight.scale, self.bias = scale, layer.bias

    def forward(self, x):
        return nn.functional.linear(x, self.weight * self.weight.scale, self.bias)

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}scale"] = self.weight.scale


def test_quantised_weights_run_and_are_saved_with_their_scales(tmp_path):
    module, tokenizer = tiny_module(), tiny_tokenizer()
    for block in module.bert.encoder.layer:
        block.output.dense = Quantised(block.output.dense)
    module.classifier = Quantised(module.classifier)
    with torch.no_grad():
        expected = module(**tokenizer(TEXTS.texts, padding=True, return_tensors="pt")).logits
    close(logits(module, tokenizer=tokenizer), expected)
    open_model(module, tokenizer=tokenizer).save(tmp_path)
    assert load_file(tmp_path / "model.safetensors")["classifier.scale"] == module.classifier.weight.scale
    with pytest.raises(InputError, match="quantised"):
        open_model(module, dtype="float64")


def test_weights_on_several_devices_stay_there():
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta"))  # "meta" stands for a second GPU.
    device = weights.choose_device(module, None)
    assert [layer.weight.device.type for layer in weights.private_copy(module, device)] == ["cpu", "meta"]
    with pytest.raises(InputError, match="device_map"):
        weights.choose_device(module, torch.device("cuda:1"))


def test_the_hooks_of_a_device_map_run_the_private_copy():
    expected = open_model(tiny_module(), tokenizer=tiny_tokenizer()).encode(TEXTS, cache=False).encoded
    module = accelerate.dispatch_model(
        tiny_module(), {"bert": "cpu", "dropout": "cpu", "classifier": "cpu"}, force_hooks=True
    )
    found = open_model(module.train(), tokenizer=tiny_tokenizer()).encode(TEXTS, cache=False).encoded
    close(found.logits, expected.logits)
    close(found.features, expected.features)
