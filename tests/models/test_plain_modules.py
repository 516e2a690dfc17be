"""Heads and blocks of modules that calibrant knows nothing about."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from calibrant.core.errors import InputError
from calibrant.models import open_model
from tests.models.support import TEXTS, Wired, close, noise, rows, seeded
from tests.tiny_models import tiny_module, tiny_tokenizer

X = noise(9, 4)


@pytest.fixture(autouse=True)
def seeded_weights():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def encode(module, x=X, **options):
    model = open_model(module, **options)
    return model, model.encode(rows(x)).encoded


def mlp(*tail):
    hidden = [nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 6), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Dropout(0.3), nn.Linear(6, 3), *tail).eval()


def test_an_mlp():
    module = mlp()
    model, encoded = encode(module, X.double().numpy())
    close(encoded.logits, module(X))
    close(encoded.features, module[:4](X))
    close(encoded.layers, {"1": module[:2](X), "3": module[:4](X)})
    close(model.head, torch.cat([module[5].weight, module[5].bias[:, None]], 1))
    assert (model.outputs, model.head_dropout, model.takes_text, model.name) == (3, 0.3, False, "Sequential")


def test_named_layers_are_read_before_an_activation_overwrites_them():
    module = mlp()
    model, encoded = encode(module, layers=["2", "0"])
    assert model.layer_names == ("0", "2")
    close(encoded.layers["0"], module[0](X))
    assert model.encode(rows(X), layers=()).encoded.layers == {}
    assert list(model.encode(rows(X), layers=["3"]).encoded.layers) == ["3"]
    with pytest.raises(InputError, match="Unknown layer 'fc'"):
        encode(module, layers=["fc"])


def test_functional_activations_and_a_head_that_is_not_registered_last():
    module = Wired(
        lambda m, x: (m.out(F.relu(m.first(x))).squeeze(), m.spare(x)),
        out=nn.Linear(8, 1, bias=False),
        first=nn.Linear(4, 8),
        spare=nn.Linear(4, 1),
    )
    model, encoded = encode(module)
    close(model.head, F.pad(module.out.weight, (0, 1)))
    close(encoded.layers["out:input"], module.first(X).relu())
    close(model.encode(rows(X[:1])).encoded.logits, module(X)[0][:1, None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("last", "name"), [(nn.Softmax(1), "softmax"), (nn.Sigmoid(), "sigmoid")])
def test_a_module_that_returns_probabilities_is_refused(last, name, dtype):
    with pytest.raises(InputError, match=f"Remove the {name}"):
        encode(mlp(last).to(dtype))


def test_log_softmax_keeps_the_head():
    module = mlp(nn.LogSoftmax(1))
    model, encoded = encode(module)
    close(encoded.logits.log_softmax(1), module(X))
    close(encoded.design() @ model.head.T, encoded.logits)


class Cosine(nn.Linear):
    def forward(self, x):
        return F.linear(F.normalize(x), F.normalize(self.weight))


@pytest.mark.parametrize(
    "build",
    [
        lambda: mlp(nn.Hardtanh(-50, 50)),  # changes none of these rows
        lambda: Wired(lambda m, x: m.body(x) / 2, body=mlp()),
        lambda: Cosine(4, 3),
        lambda: Wired(lambda m, x: x @ m.weight, weight=nn.Parameter(noise(4, 3))),
        pytest.param(lambda: torch.jit.script(mlp()), marks=pytest.mark.filterwarnings("ignore:.*torch.jit")),
    ],
)
def test_without_a_linear_head_there_are_still_logits(build):
    module = build()
    model, encoded = encode(module)
    assert model.head is None and encoded.features is None and "linear" in model.head_problem.lower()
    close(encoded.logits, module(X))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)

    def forward(self, x):
        return x + self.norm(self.convolution(x))


def test_blocks_of_every_stage_of_a_convolutional_network():
    stages = [nn.Sequential(Residual(4), Residual(4)), nn.Conv2d(4, 6, 1), nn.Sequential(Residual(6))]
    module = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2)).eval()
    images = noise(5, 4, 6, 6)
    model, encoded = encode(module, images)
    assert model.layer_names == ("0.0", "0.1", "2.0")
    close(encoded.layers["2.0"], module[:3](images).mean((2, 3)))


def test_a_one_dimensional_convolution_is_pooled_over_time():
    module = nn.Sequential(nn.Conv1d(2, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(25, 2))
    signals = noise(4, 2, 7)
    close(encode(module, signals)[1].layers["1"], module[:2](signals).mean(2))


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_transformer_encoder_in_either_layout(batch_first):
    def arrange(x):
        return x if batch_first else x.transpose(0, 1)

    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first)
    encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    module = Wired(
        lambda m, x: m.out(arrange(m.encoder(arrange(x)))[:, 0]), encoder=encoder, out=nn.Linear(4, 2)
    )
    x = noise(3, 3, 4)
    model, encoded = encode(module, x)
    assert model.layer_names == tuple(f"encoder.layers.{n}" for n in range(3))
    close(encoded.layers["encoder.layers.2"], arrange(encoder.eval()(arrange(x))).mean(1))


class OwnHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.out = tiny_module().bert, nn.Linear(16, 2)

    def forward(self, input_ids, attention_mask):
        return {"logits": self.out(self.trunk(input_ids, attention_mask).last_hidden_state[:, 0])}


def test_a_module_around_a_transformer_reads_texts_with_a_tokenizer():
    module, tokenizer = OwnHead().eval(), tiny_tokenizer()
    model = open_model(module, tokenizer=tokenizer)
    encoded = model.encode(TEXTS).encoded
    padded = tokenizer(TEXTS.texts, padding=True, return_tensors="pt")
    close(encoded.logits, module(padded.input_ids, padded.attention_mask)["logits"])
    close(model.encode(rows(padded)).encoded.layers, encoded.layers)
    assert model.layer_names == ("trunk.encoder.layer.0", "trunk.encoder.layer.1")
    assert model.takes_text and model.max_length == 96


def test_the_last_real_token_under_left_padding():
    class LastToken(nn.Module):
        def __init__(self):
            super().__init__()
            self.out = nn.Linear(4, 2)

        def forward(self, states, attention_mask):
            return self.out(states)[:, -1]

    data = {"states": noise(2, 4, 4), "attention_mask": torch.tensor([[0, 0, 1, 1], [0, 1, 1, 1]])}
    close(encode(LastToken(), data)[1].features, data["states"][:, 3])


@pytest.mark.parametrize(
    "middle", [nn.BatchNorm1d(4, track_running_stats=False), Wired(lambda m, x: F.dropout(x))]
)
def test_a_row_that_depends_on_its_batch_or_on_chance_is_refused(middle):
    module = nn.Sequential(middle, nn.Linear(4, 2))
    state = torch.get_rng_state()
    with pytest.raises(InputError, match="vary from batch to batch"):
        encode(module)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("row", [7, 2100])
def test_a_nan_is_reported_with_its_row(row):
    x = noise(2200, 4)
    x[row, 0] = torch.nan
    with pytest.raises(InputError, match=f"row {row + 1} .*NaN"):
        open_model(mlp()).encode(rows(x), what="val")


def test_a_score_for_each_token_is_refused():
    with pytest.raises(InputError, match=r"returns shape \(3, 5, 2\)"):
        encode(nn.Linear(4, 2), noise(3, 5, 4))


def test_the_callers_modes_and_wrappers_change_nothing():
    module = seeded(mlp)
    with torch.inference_mode(), torch.autocast("cpu"):
        model, encoded = encode(nn.DataParallel(module))
    close(encoded.logits, module(X))
    assert not encoded.features.is_inference() and model.fingerprint == open_model(module).fingerprint
