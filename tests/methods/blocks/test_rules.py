"""Each rule against Monte Carlo, autograd or dense algebra."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers.activations import ACT2FN
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from calibrant.core.encoded import with_intercept
from calibrant.methods.blocks.graph import EVERY
from calibrant.methods.blocks.layers import linear_layers
from calibrant.methods.blocks.posterior import LayerPosterior
from calibrant.methods.blocks.propagation import rules_of
from calibrant.methods.blocks.rules import LinearRule, normalised
from calibrant.methods.blocks.tracer import Tracer
from tests.methods.blocks.support import (
    agrees_with_draws,
    dense_covariance,
    linearised,
    mlp,
    moments,
    posteriors_of,
    random_posterior,
    seeded_module,
)
from tests.methods.problems import normal, seeded

DRAWS = 20_000
X = normal(seeded(9), 5, 4)


class After(nn.Module):
    """A function of the outputs of two linear layers, whose diagonal posteriors make them all independent."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 6), nn.Linear(4, 6), function

    def forward(self, x):
        return self.function(self.a(x), self.b(x))


def test_a_scalar_on_the_cpu_may_multiply_values_on_another_device():
    module = nn.Linear(4, 6, device="meta")
    tracer = Tracer(module, rules_of(module, posteriors_of(module)), {module}, settle=False)
    with torch.no_grad(), tracer.tracing():
        output = module(torch.ones(5, 4, device="meta")) * torch.tensor(0.5)
    assert tracer.node_of(output).spread(EVERY).is_meta


def weight_draws(layer, posterior, generator, count=DRAWS):
    root = torch.linalg.cholesky(dense_covariance(posterior))
    shifts = (normal(generator, count, len(root)) @ root.T).view(count, *posterior.spectrum.shape)
    return torch.cat([layer.matrix(), layer.bias[:, None]], 1).detach() + shifts


@pytest.mark.parametrize("kronecker", [False, True])
@pytest.mark.parametrize("build", [lambda: nn.Linear(4, 3), lambda: Conv1D(3, 4)])
@torch.no_grad()
def test_a_linear_layer_matches_draws_of_its_weights_and_inputs(build, kronecker):
    (layer,), generator = linear_layers(seeded_module(build)), seeded()
    posterior = random_posterior(layer, 0.3, kronecker)
    rule, weights = LinearRule(layer, posterior, torch.arange(3)), weight_draws(layer, posterior, generator)
    mean, root = X[:1], normal(generator, 4, 4)

    def outputs(noise):
        return (weights @ with_intercept(mean + noise)[:, :, None])[:, :, 0]

    independent = outputs(normal(generator, DRAWS, 4) * root[0])
    assert agrees_with_draws(rule.variance(mean, root[:1].square())[0], independent)
    assert not agrees_with_draws(rule.variance(mean, None)[0], independent)
    covariance, mix = rule.covariance(mean, (root.T @ root)[None])[0], normal(generator, 3, 5)
    assert agrees_with_draws(
        (mix.T @ covariance @ mix).diagonal(), outputs(normal(generator, DRAWS, 4) @ root) @ mix
    )


@torch.no_grad()
def test_the_kronecker_rule_is_the_dense_inverse_and_damping_each_factor_is_not():
    (layer,), generator, tau = (
        linear_layers(seeded_module(lambda: nn.Linear(4, 3, bias=False))),
        seeded(),
        2.0,
    )
    outer, inner = (root @ root.T for root in (normal(generator, 3, 3), normal(generator, 4, 4)))
    (g, u_out), (a, u_in) = torch.linalg.eigh(outer), torch.linalg.eigh(inner)
    posterior = LayerPosterior(0, torch.arange(3), 1 / (g[:, None] * a + tau), u_out, u_in)
    jacobian = torch.kron(torch.eye(3).double(), X[:1])
    exact = jacobian @ torch.linalg.inv(torch.kron(outer, inner) + tau * torch.eye(12)) @ jacobian.T
    rule = LinearRule(layer, posterior, torch.arange(3))
    torch.testing.assert_close(rule.covariance(X[:1], None)[0], exact)
    torch.testing.assert_close(rule.variance(X[:1], None)[0], exact.diagonal())
    damped = [torch.linalg.inv(factor + tau**0.5 * torch.eye(len(factor))) for factor in (outer, inner)]
    assert ((X[0] @ damped[1] @ X[0] * damped[0]).diagonal() < 0.9 * exact.diagonal()).all()


def trained_batch_norm():
    norm = nn.BatchNorm1d(6, eps=0.1)
    norm.weight.data.normal_(), norm.running_mean.normal_(), norm.running_var.uniform_(0.2, 3)
    return norm


def with_random_gain(norm):
    norm.weight.data.normal_()
    return norm


LAYERS = {
    name: lambda name=name: ACT2FN[name]
    for name in ("gelu", "gelu_new", "quick_gelu", "gelu_pytorch_tanh", "silu", "relu2")
}
LAYERS |= {
    "tanh": nn.Tanh,
    "prelu": lambda: with_random_gain(nn.PReLU(6)),
    "relu in place": lambda: nn.ReLU(inplace=True),
    "elu in place": lambda: nn.ELU(inplace=True),
    "dropout": nn.Dropout,
    "batch norm": trained_batch_norm,
    "layer norm": lambda: with_random_gain(nn.LayerNorm(6, eps=0.3)),
    "bare layer norm": lambda: nn.LayerNorm(6, elementwise_affine=False),
    "rms norm": lambda: with_random_gain(nn.RMSNorm(6, eps=0.3)),
    "llama's norm": lambda: with_random_gain(LlamaRMSNorm(6, eps=0.3)),
    "gemma's norm": lambda: with_random_gain(GemmaRMSNorm(6)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_activations_and_norms_match_their_jacobians(name):
    module = seeded_module(lambda: nn.Sequential(nn.Linear(4, 6), LAYERS[name]()))
    rtol = 1e-5 if "'s" in name else 1e-12  # Transformers normalises in float32.
    for full in (False, True):
        posteriors = posteriors_of(module, kronecker=full)
        expected = linearised(module, posteriors, X)
        torch.testing.assert_close(
            moments(module, posteriors, X, full=full)[1], expected, rtol=rtol, atol=1e-14
        )


@pytest.mark.parametrize("rows", [1, 5])
def test_batch_norm_gives_its_closed_form_at_any_batch_size(rows):
    module = seeded_module(lambda: nn.Sequential(nn.Linear(4, 6), trained_batch_norm()))
    (posterior,), norm = posteriors_of(module), module[1]
    before = with_intercept(X[:rows]).square() @ posterior.spectrum.T
    expected = norm.weight.detach().square() * before / (norm.running_var + norm.eps)
    torch.testing.assert_close(moments(module, (posterior,), X[:rows])[1], expected)


def test_holding_the_statistics_constant_would_miss_an_outlying_feature():
    mean, spread = normal(seeded(), 1, 64), torch.ones(1, 64).double()
    mean[0, 0] = 100
    jacobian = torch.func.jacrev(lambda x: F.layer_norm(x, (64,)))(mean[0])
    found = normalised(mean, spread, 1.0, 1e-5, centred=True)[0]
    torch.testing.assert_close(found, jacobian.square().sum(1))
    assert found[0] < 0.05 / mean.var(correction=0)


@pytest.mark.parametrize(("size", "close"), [(1e-5, True), (1.0, False)])
def test_an_activation_meets_monte_carlo_as_the_variance_shrinks(size, close):
    module = seeded_module(lambda: nn.Sequential(nn.Linear(4, 3), nn.GELU()))
    (posterior,) = posteriors_of(module, size=size)
    draws = F.gelu(weight_draws(linear_layers(module)[0], posterior, seeded()) @ with_intercept(X).T).mT
    assert agrees_with_draws(moments(module, (posterior,), X)[1], draws) == close


def overwriting(a, b):
    gate = a.tanh()
    a += b
    a *= 3
    return torch.cat([a, gate], 1)


FUNCTIONS = {
    "residual": lambda a, b: a + b,
    "a value added to itself": lambda a, b: a + a,
    "weighted difference": lambda a, b: torch.sub(1 - a, b / 3, alpha=2),
    "swish by hand": lambda a, b: a * a.sigmoid(),
    "join": lambda a, b: torch.cat([a[:, 1:], torch.ones_like(a), b.chunk(2, 1)[1]], -1),
    "pooling": lambda a, b: torch.stack([a, b], 1).mean(1),
    "broadcast": lambda a, b: a + b.sum(1, keepdim=True),
    "views": lambda a, b: a.view(-1, 2, 3).mT.flatten(1),
    "fixed matrix": lambda a, b: (
        F.linear(a, torch.arange(18.0).view(3, 6).to(a)) + b @ torch.ones(6, 3).to(b)
    ),
    "in place": overwriting,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_sums_views_and_work_in_place_match_their_jacobians(name):
    module = seeded_module(lambda: After(FUNCTIONS[name]))
    posteriors = posteriors_of(module)
    if name == "in place":
        plain = seeded_module(lambda: After(lambda a, b: torch.cat([3 * (a + b), a.tanh()], 1)))
    expected = linearised(plain if name == "in place" else module, posteriors, X)
    torch.testing.assert_close(moments(module, posteriors, X)[1], expected)


def test_a_gated_product_matches_draws_and_needs_its_second_order_term():
    module, generator = seeded_module(lambda: After(torch.mul)), seeded()
    posteriors = posteriors_of(module, size=0.2)
    a, b = (weight_draws(*pair, generator) for pair in zip(linear_layers(module), posteriors, strict=True))
    draws = ((a @ with_intercept(X).T) * (b @ with_intercept(X).T)).mT
    assert agrees_with_draws(moments(module, posteriors, X)[1], draws)
    assert not agrees_with_draws(linearised(module, posteriors, X), draws)


class Attending(nn.Module):
    """Four heads of size 2, from one fused projection, with `groups` heads of keys and values."""

    def __init__(self, groups=4, causal=False, mask=None, eager=False):
        super().__init__()
        self.fused, self.groups, self.causal, self.mask = nn.Linear(4, 8 + 4 * groups), groups, causal, mask
        self.eager = eager

    def forward(self, x):
        return self.mix(self.fused(x))

    def mix(self, fused):
        sizes = [8, 2 * self.groups, 2 * self.groups]
        q, k, v = (part.unflatten(-1, (-1, 2)).transpose(1, 2) for part in fused.split(sizes, -1))
        if self.eager:
            mixed = (q @ k.mT * 2**-0.5 + self.mask).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, self.mask, is_causal=self.causal, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(1)


PADDING = torch.tensor([True, True, True, False, False]).view(1, 1, 1, 5)
ATTENTIONS = {
    "plain": {},
    "causal, grouped": {"causal": True, "groups": 2},
    "padding, one group": {"mask": PADDING, "groups": 1},
    "additive mask": {"mask": PADDING.double().log() + normal(seeded(), 5, 5)},
    "eager": {"mask": PADDING.double().log(), "eager": True},
}


@pytest.mark.parametrize("kronecker", [False, True])
@pytest.mark.parametrize("name", ATTENTIONS)
@torch.no_grad()
def test_attention_matches_draws_of_the_value_weights_that_all_tokens_share(name, kronecker):
    module, x = seeded_module(lambda: Attending(**ATTENTIONS[name])), X[None] + 1
    (layer,), values = linear_layers(module), 2 * module.groups
    posterior = random_posterior(layer, 0.1, kronecker)
    fused = with_intercept(x[0]) @ weight_draws(layer, posterior, seeded(), 2000).mT
    fused[..., :-values] = module.fused(x)[..., :-values]  # Queries and keys keep their means.
    assert agrees_with_draws(moments(module, (posterior,), x)[1][0], module.mix(fused))


@pytest.mark.parametrize("tokens", [3, 5])
def test_the_shortcut_for_isotropic_noise_changes_nothing(tokens):
    module = seeded_module(lambda: Attending(causal=True, groups=2))
    module.fused.bias, (general,) = None, posteriors_of(module, kronecker=True)
    even = replace(general, spectrum=general.spectrum[:, :1].expand(-1, 4), input_basis=None)
    uneven = replace(even, spectrum=even.spectrum + 1e-14 * torch.arange(4))
    x = X[None, :tokens]
    torch.testing.assert_close(moments(module, (even,), x)[1], moments(module, (uneven,), x)[1])


def test_attention_over_equal_tokens_does_not_average_the_weights_doubt_away():
    module, x = seeded_module(Attending), X[:1].expand(1, 32, 4)
    (posterior,) = posteriors_of(module)
    one_token = with_intercept(X[:1]).square() @ posterior.spectrum[-8:].T
    torch.testing.assert_close(moments(module, (posterior,), x)[1][:, :8], one_token)


@torch.no_grad()
def test_certain_attention_carries_the_variance_of_independent_tokens():
    class Doubting(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.attention = nn.Linear(4, 20), Attending(causal=True, groups=2)

        def forward(self, x):
            return self.attention(self.tokens(x).view(-1, 5, 4))

    module = seeded_module(Doubting)
    (posterior,), attention = posteriors_of(module, "tokens"), module.attention
    tokens = weight_draws(linear_layers(module)[0], posterior, seeded(), 2000) @ with_intercept(X)[0]
    fused = attention.fused(tokens.view(-1, 5, 4))
    fused[..., :-4] = attention.fused(module.tokens(X[0]).view(5, 4))[..., :-4]
    assert agrees_with_draws(moments(module, (posterior,), X[:1])[1][0], attention.mix(fused))


@pytest.mark.parametrize("kronecker", [False, True])
def test_covariance_is_carried_through_an_mlp_with_an_error_of_second_order(kronecker):
    module, errors = mlp(4, 6, 5, 6, 3), []
    for size in (1e-3, 1e-4):
        posteriors = posteriors_of(module, size=size, kronecker=kronecker)
        errors.append(
            (moments(module, posteriors, X, full=True)[1] - linearised(module, posteriors, X)).norm()
        )
    assert errors[0] / errors[1] == pytest.approx(100, rel=0.05)


def test_variances_alone_are_exact_for_one_hidden_layer_and_rank_the_rows_of_deeper_ones():
    shallow, deep, x = mlp(4, 6, 3), mlp(4, 16, 16, 16, 1), 2 * normal(seeded(), 100, 4)
    posteriors = posteriors_of(shallow, size=1e-8)
    torch.testing.assert_close(
        moments(shallow, posteriors, X)[1], linearised(shallow, posteriors, X), rtol=1e-5, atol=0
    )
    posteriors = posteriors_of(deep, size=1e-8)
    both = torch.cat([moments(deep, posteriors, x)[1], linearised(deep, posteriors, x)], 1)
    assert both.argsort(0).argsort(0).T.double().corrcoef()[0, 1] > 0.9


def test_an_uncertain_head_alone_gives_the_closed_form():
    module = mlp(4, 6, 3)
    (posterior,) = posteriors_of(module, "2")
    expected = with_intercept(module[:2](X).detach()).square() @ posterior.spectrum.T
    torch.testing.assert_close(moments(module, (posterior,), X)[1], expected)


@pytest.mark.parametrize("full", [False, True])
def test_the_variance_is_that_of_centred_logits_or_of_the_difference_of_two(full):
    for outputs, width, readout in ((3, 3, torch.eye(3) - 1 / 3), (2, 1, torch.tensor([[-1.0, 1.0]]))):
        module, reading = mlp(4, 6, outputs), nn.Linear(outputs, width, bias=False).double()
        reading.weight.data = readout.double()
        posteriors = posteriors_of(module, "0", size=1e-9) + posteriors_of(
            module, "2", size=1e-9, kronecker=True
        )
        expected = linearised(nn.Sequential(*module, reading), posteriors, X)
        normalising = nn.Sequential(*module, nn.LogSoftmax(1))
        found = moments(normalising, posteriors, X, full=full, centred=width > 1, width=width)[1]
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
