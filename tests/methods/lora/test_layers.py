import copy

import peft
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import calibrant
from calibrant.core.errors import NotApplicable
from calibrant.models.adapters.lora import adapter_layers, shifting
from tests.methods.lora.adapted import RANK, SIZE, Pooled, Tokens, adapted, encoded, matrices, tokens
from tests.methods.problems import normal, seeded


class Transposed(Tokens):
    def __init__(self):
        super().__init__()
        self.first = Conv1D(3, SIZE)


class PositionsFirst(Tokens):
    def forward(self, x):
        return self.first(x.transpose(0, 1)).mean(0)


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Embedding(4, 3)


def vera():
    return peft.VeraConfig(r=RANK, target_modules=["first", "second"])


@pytest.mark.parametrize(
    "build",
    [
        lambda: adapted(Pooled),
        lambda: adapted(Pooled, use_rslora=True, rank_pattern={"first": 3}),
        lambda: adapted(Transposed, fan_in_fan_out=True),
        lambda: adapted(Pooled, config=vera()),
    ],
    ids=["lora", "rslora", "conv1d", "vera"],
)
def test_the_factors_are_what_peft_adds(build):
    for layer in adapter_layers(build()):
        x = normal(seeded(), 4, layer.a.shape[1])
        torch.testing.assert_close(layer.update(x), layer.module(x) - layer.module.base_layer(x))


def test_a_shift_acts_as_moved_weights_and_writes_none():
    module, generator, x = adapted(Pooled), seeded(), tokens(3)
    moved, before, layers = copy.deepcopy(module), module(x), adapter_layers(module)
    shifts = [(normal(generator, *layer.a.shape), normal(generator, *layer.b.shape)) for layer in layers]
    for layer, pair in zip(layers, shifts, strict=True):
        for matrix, shift in zip(matrices(moved.get_submodule(layer.name)), pair, strict=True):
            matrix += shift
    with shifting(layers, shifts):
        torch.testing.assert_close(module(x), moved(x))
    assert torch.equal(module(x), before)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (Pooled, "no LoRA or VeRA layers"),
        (lambda: adapted(Pooled, use_dora=True), "second is DoRA"),
        (lambda: adapted(Embedded), "first is PEFT's lora.Embedding"),
        (
            lambda: adapted(Pooled, config=peft.IA3Config(target_modules=["first"], feedforward_modules=[])),
            "ia3",
        ),
    ],
)
def test_other_adapters_are_refused_by_name(build, words):
    with pytest.raises(NotApplicable, match=words):
        adapter_layers(build())


def test_a_model_that_puts_positions_first_is_refused_only_where_rows_would_be_mixed():
    rows, runner = encoded(adapted(PositionsFirst), tokens(4))
    calibrant.TFB().check(runner, rows.inputs)
    for method in (calibrant.TFB(per_token=True), calibrant.LaplaceLoRA(), calibrant.MCDropoutLoRA()):
        with pytest.raises(NotApplicable, match="rows along its first axis"):
            method.check(runner, rows.inputs)
