"""Fast blocks against the model's own code."""

import peft
import pytest
import torch

from calibrant.models import open_model
from calibrant.models.inputs import TextInputs
from calibrant.models.running import fast_blocks
from calibrant.models.running.packing import packed
from tests.tiny_models import tiny_module, tiny_tokenizer

TEXTS = ["four", "five!", "sixsix", "a much longer text", "a much longer text, too", "x"]


def with_biases(family, **settings):
    """A new model's biases are all 0, which would hide one that is left out."""
    module, generator = tiny_module(family, **settings), torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(generator=generator)
    return module


def fast_calls(module, monkeypatch, **options):
    """How often a fast block ran, in an encoding that must match each text run alone by Transformers."""
    calls, forward, tokenizer = [], fast_blocks.FastBlocks._forward, tiny_tokenizer("roberta")
    model, inputs = open_model(module, tokenizer=tokenizer, device="cpu", **options), TextInputs(TEXTS)
    model.inspect(inputs)
    monkeypatch.setattr(
        fast_blocks.FastBlocks, "_forward", lambda *a, **k: calls.append(1) or forward(*a, **k)
    )
    encoded = model.encode(inputs, cache=False).encoded
    for row, text in enumerate(TEXTS):
        own = module(**tokenizer(text, return_tensors="pt"), output_hidden_states=True)
        torch.testing.assert_close(encoded.logits[row], own.logits[0], atol=1e-4, rtol=1e-4)
        if "1" in encoded.layers:
            torch.testing.assert_close(
                encoded.layers["1"][row], own.hidden_states[1][0].mean(0), atol=1e-4, rtol=0
            )
    return len(calls)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra"])
def test_fast_blocks_give_the_models_own_outputs(family, monkeypatch):
    assert fast_calls(with_biases(family), monkeypatch) > 0


@pytest.mark.parametrize("family", ["bert", "distilbert"])
@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
def test_packed_weights_give_the_models_own_outputs(family, stored, monkeypatch):
    packs = []
    monkeypatch.setattr(fast_blocks, "_LEAST_PACKED", 1)
    monkeypatch.setattr(fast_blocks, "packed", lambda *args: packs.append(1) or packed(*args))
    module = with_biases(family).to(stored).float()
    assert fast_calls(module, monkeypatch) > 0
    assert len(packs) == 4 * module.config.num_hidden_layers


@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
def test_packing_rounds_neither_the_weights_nor_the_rows(stored):
    generator = torch.Generator().manual_seed(0)
    weight, rows, bias = (torch.randn(size, generator=generator) for size in ((70, 50), (3, 50), (70,)))
    weight = weight.to(stored).float()
    exact = rows.double() @ weight.double().T + bias
    torch.testing.assert_close(packed(weight, bias)(rows).double(), exact, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "settings", [{"hidden_act": "relu"}, {"is_decoder": True}, {"attn_implementation": "eager"}]
)
def test_other_configurations_run_their_own_code(settings, monkeypatch):
    assert fast_calls(with_biases("bert", **settings), monkeypatch) == 0


def test_an_adapter_runs_its_own_code(monkeypatch):
    config = peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False, task_type="SEQ_CLS")
    assert fast_calls(peft.get_peft_model(with_biases("bert"), config).eval(), monkeypatch) == 0


def test_a_hook_or_a_named_layer_inside_a_block_is_honoured(monkeypatch):
    module = with_biases("bert")
    module.bert.encoder.layer[0].output.dense.register_forward_hook(lambda _, args, output: 2 * output)
    assert fast_calls(module, monkeypatch, layers=["bert.encoder.layer.1.intermediate"]) == 0


def test_blocks_that_disagree_with_the_model_are_not_used(monkeypatch):
    monkeypatch.setattr(
        fast_blocks.FastBlocks, "_forward", lambda self, parts, hidden_states, *a, **k: hidden_states
    )
    assert fast_calls(with_biases("bert"), monkeypatch) == 0
