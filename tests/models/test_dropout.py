"""Whole-model dropout against closed forms and against torch's own train mode."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from calibrant.core.errors import NotApplicable
from calibrant.models import open_model
from calibrant.models.running.dropout import FixedDropout
from tests.models.support import TEXTS, Wired, close, noise, rows, seeded
from tests.tiny_models import tiny_module, tiny_tokenizer

ATTENTION_ONLY = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.3}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {}),
        ("bert", ATTENTION_ONLY),
        ("bert", ATTENTION_ONLY | {"attn_implementation": "eager"}),
        ("distilbert", {}),
        ("roberta", {}),
        ("gpt2", {}),
        ("llama", {"attention_dropout": 0.3}),
    ],
)
def test_a_text_gets_the_same_draws_alone_and_in_a_batch(family, settings):
    model = open_model(tiny_module(family, **settings), tokenizer=tiny_tokenizer(family))
    draws = model.dropout_logits(TEXTS, 2, seed=1)
    assert draws.shape == (2, len(TEXTS), 3)
    close(draws, torch.cat([model.dropout_logits(TEXTS.take([n]), 2, seed=1) for n in range(len(TEXTS))], 1))
    assert not torch.allclose(draws[0], draws[1])
    assert not torch.allclose(draws, model.dropout_logits(TEXTS, 2, seed=2))


@pytest.mark.parametrize(
    ("family", "name"), [("bert", "attention_probs_dropout_prob"), ("llama", "attention_dropout")]
)
def test_attention_with_a_vanishing_rate_is_plain_attention(family, name):
    module = tiny_module(family, **{"hidden_dropout_prob": 0.0, name: 1e-9}).train()
    ids = torch.arange(5, 17).view(2, 6)
    for mask in (torch.ones_like(ids), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])):
        with FixedDropout(0, 0, 2, {}) as mode:
            actual = module.base_model(ids, attention_mask=mask).last_hidden_state
        assert len(mode.shapes) == 2
        expected = module.eval().base_model(ids, attention_mask=mask).last_hidden_state
        close(actual[mask == 1], expected[mask == 1])
        module.train()


def test_mean_and_variance_before_a_linear_layer():
    """Inverted dropout keeps the mean, and has variance p/(1 − p) · Σ w²x²."""
    module = seeded(lambda: Wired(lambda m, x: m.out(F.dropout(x, 0.25, m.training)), out=nn.Linear(40, 2)))
    x, passes = noise(1, 40), 1500
    model = open_model(module)
    draws = model.dropout_logits(rows(x), passes, 0)[:, 0]
    variance = (module.out.weight * x).square().sum(1) / 3
    assert ((draws.mean(0) - module.out(x)[0]).abs() < 4 * (variance / passes).sqrt()).all()
    assert ((draws.var(0) / variance - 1).abs() < 4 * (2 / passes) ** 0.5).all()
    assert model.head_dropout == 0.25


def test_masks_are_independent_across_positions_sites_and_passes():
    masks = []
    for draw in range(2):
        with FixedDropout(0, draw, 1, {}):
            masks += [F.dropout(torch.ones(1, 200, 200))[0] - 1 for _ in range(2)]
    first = masks[0]
    products = [first * other for other in (1, *masks[1:], first.roll(1, 0), first.roll(1, 1), first.T)]
    assert all(product.mean().abs() < 5 / 200 for product in products)


def packed(module, x):
    lengths = 2 + (x[:, 0, 0] > 0) + (x[:, 0, 1] > 0)
    sequence = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return module.part(sequence)[1][0][-1]


NETWORKS = {
    "channels": (lambda m, x: m.part(x).sum(1), lambda: nn.Dropout1d(0.4)),
    "alpha": (lambda m, x: m.part(x).sum(1), lambda: nn.AlphaDropout(0.3)),
    "in place": (lambda m, x: (y := x + 1, m.part(y))[0].sum(1), lambda: nn.Dropout(0.4, inplace=True)),
    "attention": (
        lambda m, x: m.part(x, x, x)[0][:, 0],
        lambda: nn.MultiheadAttention(4, 2, 0.4, batch_first=True),
    ),
    "tokens first": (
        lambda m, x: m.part(x.transpose(0, 1))[0],
        lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.2),
    ),
    "time folded with rows": (
        lambda m, x: m.part(x.transpose(0, 1).reshape(-1, 4)).view(4, -1, 4).sum(0),
        lambda: nn.Dropout(0.4),
    ),
    "gru": (lambda m, x: m.part(x)[0][:, -1], lambda: nn.GRU(4, 2, 3, True, True, 0.4, bidirectional=True)),
    "packed lstm": (packed, lambda: nn.LSTM(4, 4, 2, dropout=0.4)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_each_kind_of_dropout_has_the_moments_that_torch_gives_it(name):
    function, part = NETWORKS[name]
    module = seeded(lambda: Wired(lambda m, x: m.out(function(m, x)), part=part(), out=nn.Linear(4, 2)))
    x, passes = noise(4, 4, 4), 250
    model = open_model(module)
    alone = model.dropout_logits(rows(x[2:3]), passes, 0)[:, 0]
    close(model.dropout_logits(rows(x), 3, 0)[:, 2], alone[:3])
    with torch.no_grad():
        reference = seeded(lambda: module.train()(x[2:3].repeat(10_000, 1, 1)))
    centre = reference.mean(0)
    for moment in (lambda z: z, lambda z: (z - centre).square()):
        error = moment(alone).mean(0) - moment(reference).mean(0)
        assert (error.abs() < 4 * moment(reference).std(0) / passes**0.5).all()


def test_batch_normalisation_stays_in_eval_mode():
    module = seeded(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 4, bias=False)))
    nn.init.eye_(module[2].weight)
    x = noise(5, 4) + 10
    draws = open_model(module).dropout_logits(rows(x), 4, 0)
    close(draws, (draws != 0) * 2 * x)
    assert draws.any() and not module[0].running_mean.any()


@pytest.mark.parametrize(
    "middle",
    [
        nn.Identity(),
        nn.Dropout(0.0),
        Wired(lambda m, x: (F.dropout(x, 0.5, m.training), x)[1]),  # unused
        Wired(lambda m, x: x + torch.randn_like(x) if m.training else x),
    ],
)
def test_no_repeatable_dropout_is_not_applicable(middle):
    model, x = open_model(seeded(lambda: nn.Sequential(middle, nn.Linear(4, 2)))), rows(noise(3, 4))
    before = model.encode(x, cache=False).encoded.logits
    with pytest.raises(NotApplicable, match=r"no active dropout|randn_like"):
        model.dropout_logits(x, 2, 0)
    assert torch.equal(model.encode(x, cache=False).encoded.logits, before)
