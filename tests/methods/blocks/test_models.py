"""Whole models, as they are."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from calibrant.core.errors import NotApplicable
from calibrant.methods.blocks import graph
from calibrant.methods.blocks.propagation import Propagation
from calibrant.methods.blocks.rules import LinearRule
from calibrant.methods.blocks.survey import survey, top_layers
from calibrant.models import TextInputs, open_model
from calibrant.models.inputs import TensorInputs
from calibrant.models.pooled import PooledClassifier
from tests.methods.blocks.support import (
    FAMILIES,
    TEXTS,
    family_case,
    mlp,
    moments,
    posteriors_of,
    sampled,
    seeded_module,
)
from tests.methods.problems import normal, seeded
from tests.tiny_models import PAD, TEXT_FAMILIES, tiny_module, tiny_tokenizer

X = normal(seeded(), 5, 4)


def propagate(model, inputs, *names, **settings):
    with model.interior(inputs) as inside:
        posteriors = posteriors_of(inside.module, *names, **settings)
        return Propagation(posteriors, 3, False, False).moments(inside, inputs)


def surveyed(model, inputs, blocks):
    with model.interior(inputs) as inside:
        found = survey(inside, inputs, top_layers(inside, inputs, blocks)[0])
    found.require_rules()
    return {layer.name: outputs.tolist() for layer, outputs in found.outputs.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_zero_variance_gives_the_models_logits_and_neither_batch_mates_nor_the_kernel_matter(family):
    model, inputs = family_case(family)
    plain = model.encode(inputs, cache=False).encoded.logits
    logits, variance = propagate(model, inputs, size=0.0)
    assert torch.equal(logits, plain) and not variance.any()

    together = propagate(model, inputs, kronecker=True)
    assert torch.equal(together[0], plain) and (together[1] > 0).all()
    for row in (1, 2):
        alone = propagate(model, inputs.take([row]), kronecker=True)
        torch.testing.assert_close(alone[:, 0], together[:, row], rtol=1e-3, atol=1e-5)
    eager = propagate(*family_case(family, attn_implementation="eager"), kronecker=True)
    torch.testing.assert_close(eager, together, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_padding_changes_nothing(family):
    module, ids = tiny_module(family, pad_token_id=PAD).double(), torch.tensor([[7, 9, 11, 8]])
    posteriors, padded = posteriors_of(module), F.pad(ids, (0, 5), value=PAD)

    def variance(ids):
        with torch.no_grad(), Propagation(posteriors, 3, False, False).watching(module) as variance_of:
            return variance_of(
                module(input_ids=ids, attention_mask=(ids != PAD).long(), use_cache=False).logits
            )

    torch.testing.assert_close(variance(padded), variance(ids), rtol=1e-5, atol=0)


def test_mean_pooling_leaves_out_the_padding():
    module = seeded_module(lambda: PooledClassifier(tiny_module("gpt2").transformer))
    model = open_model(module, tokenizer=tiny_tokenizer("gpt2"))
    assert list(surveyed(model, TEXTS, 0)) == ["head.hidden", "head.output"]
    torch.testing.assert_close(propagate(model, TEXTS.take([2]))[:, 0], propagate(model, TEXTS)[:, 2])


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_only_the_tokens_that_the_head_reads_are_computed_and_that_changes_nothing(family, monkeypatch):
    (model, inputs), rows, variance = family_case(family), [], LinearRule.variance

    def counting(rule, mean, spread):
        rows.extend([len(mean)] * (".1." in rule.layer.name))
        return variance(rule, mean, spread)

    monkeypatch.setattr(LinearRule, "variance", counting)
    lazy = propagate(model, inputs)
    assert rows and max(rows) <= len(inputs)
    spread = graph.Node.spread
    monkeypatch.setattr(graph.Node, "spread", lambda node, query: query.take(spread(node, graph.EVERY)))
    torch.testing.assert_close(propagate(model, inputs), lazy)
    assert max(rows) > len(inputs)


ATTENTION = {"bert": ("value",), "llama": ("v_proj",)}
MLP = {"bert": ("intermediate.dense",), "llama": ("gate_proj", "up_proj", "down_proj")}


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_the_mlp_the_attention_both_or_neither_may_be_uncertain(family):
    model, inputs = family_case(family)
    head = ("classifier", "score")
    neither, attention, feedforward, both = (
        propagate(model, inputs, *head, *names, size=1e-7)
        for names in ((), ATTENTION[family], MLP[family], ATTENTION[family] + MLP[family])
    )
    for other in (attention, feedforward, both):
        assert torch.equal(other[0], neither[0]) and (other[1] > neither[1]).all()
    torch.testing.assert_close(both[1] + neither[1], attention[1] + feedforward[1], rtol=1e-3, atol=0)


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "vit"])
def test_the_top_block_is_close_to_monte_carlo(family):
    """The rules drop correlations, so the two agree roughly. 25 pairs of draws are good to 30% at one logit."""
    model, inputs = family_case(family, initializer_range=0.1)
    inputs = inputs.take([0, 2, 4])
    names = [name for name in surveyed(model, inputs, 1) if "classifier" not in name and name != "score"]
    with model.interior(inputs) as inside:
        posteriors = posteriors_of(inside.module, *names, size=1e-6)
    ratio = propagate(model, inputs, *names, size=1e-6)[1] / sampled(model, inputs, posteriors, 50).var(0)
    assert 0.6 < ratio.log().mean().exp() < 1.6


def test_the_top_blocks_leave_out_queries_and_keys():
    block = "bert.encoder.layer.1."
    assert list(surveyed(*family_case("bert"), 1)) == [
        *(block + name for name in ("attention.self.value", "attention.output.dense")),
        *(block + name for name in ("intermediate.dense", "output.dense")),
        "bert.pooler.dense",
        "classifier",
    ]
    assert list(surveyed(*family_case("distilbert"), 0)) == ["pre_classifier", "classifier"]
    assert surveyed(*family_case("gpt2"), 2)["transformer.h.0.attn.c_attn"] == list(range(32, 48))
    assert list(surveyed(open_model(mlp(4, 5, 5, 5, 3)), TensorInputs({"0": X}), 2)) == ["2", "4", "6"]


class Spectral(nn.Module):
    def forward(self, x):
        return torch.fft.fft(x).real


class Detour(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.detach().numpy() ** 2)


class Overwriting(nn.Module):
    def forward(self, x):
        x[:, :2].mul_(2)
        return x


@pytest.mark.parametrize(
    "layer", [Spectral, Detour, Overwriting, lambda: nn.GroupNorm(2, 4), lambda: nn.Softmax(1)]
)
def test_an_unknown_layer_is_refused_by_name_unless_it_lies_below_the_uncertain_ones(layer):
    module = seeded_module(lambda: nn.Sequential(nn.Linear(4, 4), layer(), nn.Linear(4, 4), nn.Linear(4, 3)))
    model, inputs = open_model(module), TensorInputs({"0": X})
    with pytest.raises(NotApplicable, match=rf"the layer 1 \({type(module[1]).__name__}\), which calls"):
        surveyed(model, inputs, 2)
    assert list(surveyed(model, inputs, 1)) == ["2", "3"]


def test_a_half_precision_model_keeps_its_variances_in_float32():
    module = mlp(4, 6, 3).float()
    posteriors = posteriors_of(module, size=1e-9)
    exact = moments(module, posteriors, X.float())[1]
    torch.testing.assert_close(moments(module.half(), posteriors, X.half())[1], exact, rtol=0.02, atol=0)


def test_the_graph_does_not_grow_with_depth(monkeypatch):
    alive, compute = [], graph.Attention.compute

    def counting(node, query):
        seen, waiting = set(), [node]
        while waiting:
            seen.update(fresh := set(waiting.pop().parents) - seen)
            waiting += fresh
        alive.append(len(seen))
        return compute(node, query)

    monkeypatch.setattr(graph.Attention, "compute", counting)
    propagate(family_case("llama", num_hidden_layers=6)[0], TextInputs(TEXTS.texts[:1]))
    assert len(alive) == 6 and max(alive) <= 2
