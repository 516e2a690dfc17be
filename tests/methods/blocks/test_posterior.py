"""The Laplace fit, variances that the user brings, and draws from either."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import calibrant
from calibrant.core.encoded import with_intercept
from calibrant.core.likelihood import Categorical
from calibrant.methods.blocks.laplace import fit_curvatures
from calibrant.methods.blocks.layers import linear_layers
from calibrant.models import open_model
from calibrant.models.inputs import TensorInputs
from tests.methods.blocks.support import (
    TEXTS,
    agrees_with_draws,
    dense_covariance,
    family_case,
    linearised,
    mlp,
    posteriors_of,
    problem_for,
    sampled,
    seeded_module,
)
from tests.methods.problems import LIKELIHOODS, normal, seeded

X = normal(seeded(), 7, 4)


class Tokens(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.each, self.head = nn.Linear(2, 3), nn.Linear(3, outputs, bias=False)

    def forward(self, x):
        return self.head(self.each(x.view(len(x), 2, 2)).tanh_().sum(1))


def curvatures(model, inputs, likelihood, structure, signs):
    with model.interior(inputs) as inside:
        outputs = {layer: torch.arange(len(layer.stored)) for layer in linear_layers(inside.module)}
        return fit_curvatures(inside, inputs, outputs, likelihood, structure, signs)


def gauss_newton(module, name, x, likelihood):
    weights = {key: value for key, value in module.named_parameters() if key.startswith(name)}
    parts = torch.func.jacrev(lambda w: torch.func.functional_call(module, w, (x,)))(weights).values()
    jacobian = torch.cat([part if part.ndim == 4 else part[..., None] for part in parts], -1).flatten(2)
    hessians = torch.stack([likelihood.hessian_sum(row[None]) for row in module(x)])
    return (jacobian.mT @ hessians @ jacobian).sum(0).detach()


@pytest.mark.parametrize("kind", LIKELIHOODS)
def test_the_curvature_is_that_of_the_dense_gauss_newton_matrix(kind):
    likelihood, module = LIKELIHOODS[kind], seeded_module(lambda: Tokens(3))
    diagonal = curvatures(open_model(module), TensorInputs({"0": X}), likelihood, "diagonal", X)
    for found, name in zip(diagonal, ("each", "head"), strict=True):
        torch.testing.assert_close(
            found.spectrum.flatten(), gauss_newton(module, name, X, likelihood).diagonal()
        )

    module = mlp(4, 5, 3)  # Kronecker factors are exact for one row, and keep the trace for more.
    one, many = (
        curvatures(open_model(module), TensorInputs({"0": x}), likelihood, "kronecker", x)[0]
        for x in (X[:1], X)
    )
    torch.testing.assert_close(dense_covariance(one), gauss_newton(module, "0", X[:1], likelihood))
    torch.testing.assert_close(many.spectrum.sum(), gauss_newton(module, "0", X, likelihood).trace())


def test_random_signs_give_the_curvature_on_average():
    module, signs = mlp(4, 3, 5), torch.cartesian_prod(*[torch.tensor([-1, 1])] * 5)
    inputs = TensorInputs({"0": X[:1].expand(32, 4)})
    found = curvatures(open_model(module), inputs, Categorical(), "diagonal", signs)[0].spectrum
    torch.testing.assert_close(
        found.flatten() / 32, gauss_newton(module, "0", X[:1], Categorical()).diagonal()
    )


@pytest.mark.parametrize(("family", "structure"), [("bert", "kronecker"), ("gpt2", "diagonal")])
def test_padding_adds_nothing_to_the_curvature(family, structure, monkeypatch):
    (model, _), texts = family_case(family), TEXTS.take([0, 2])
    together = curvatures(model, texts, Categorical(), structure, X)
    with model.interior(texts) as inside:
        assert len(list(inside.batches(texts))) == 1
        monkeypatch.setattr(inside.network, "pads", False)
    for padded, alone in zip(together, curvatures(model, texts, Categorical(), structure, X), strict=True):
        assert (padded.spectrum - alone.spectrum).abs().max() <= 1e-3 * alone.spectrum.max() + 1e-9


def test_a_linear_regression_gets_its_conjugate_posterior_from_any_share_of_the_rows():
    problem = problem_for(mlp(4, 1), "gaussian", rows=400)
    design = with_intercept(problem.train.inputs.columns["0"])
    exact = torch.linalg.inv(design.T @ design / problem.likelihood.noise + 3 * torch.eye(5))
    (whole,), (half,) = (
        calibrant.SinglePass(prior_precision=3, curvature_rows=rows).posterior(problem).posteriors
        for rows in (400, 200)
    )
    torch.testing.assert_close(dense_covariance(whole), exact)
    assert dense_covariance(half).trace().item() == pytest.approx(exact.trace().item(), rel=0.15)


@pytest.mark.parametrize("kronecker", [False, True])
def test_draws_have_the_posteriors_covariance_and_come_in_opposite_pairs(kronecker):
    module = mlp(4, 3)
    posteriors, model, inputs = (
        posteriors_of(module, kronecker=kronecker),
        open_model(module),
        TensorInputs({"0": X}),
    )
    draws = sampled(model, inputs, posteriors, 400, scale=4.0)
    assert agrees_with_draws(4 * linearised(module, posteriors, X), draws[::2])
    assert not agrees_with_draws(2 * linearised(module, posteriors, X), draws[::2])
    torch.testing.assert_close(draws[0] + draws[1], 2 * module(X))
    torch.testing.assert_close(sampled(model, inputs.take([3]), posteriors, 4, scale=4.0), draws[:4, 3:4])


def test_the_blocks_below_run_once_for_all_draws():
    (model, inputs), calls = family_case.__wrapped__("llama"), Counter()
    with model.interior(inputs) as inside:
        posteriors = posteriors_of(inside.module, "1.self_attn.v_proj")
        for index, block in enumerate(inside.module.model.layers):
            block.mlp.act_fn.register_forward_hook(lambda *_, index=index: calls.update([index]))
    sampled(model, inputs.take([0]), posteriors, 6)
    assert calls == {0: 1, 1: 6}


def test_both_methods_use_one_posterior():
    problem = problem_for(mlp(4, 5, 5, 5, 3), "categorical")
    one, other = (
        method.posterior(replace(problem, shared=type(problem.shared)()))
        for method in (calibrant.SinglePass(), calibrant.LaplaceBlocks())
    )
    assert [part.index for part in one.posteriors] == [1, 2, 3] and one.diagnostics == other.diagnostics
    for a, b in zip(one.posteriors, other.posteriors, strict=True):
        assert torch.equal(dense_covariance(a), dense_covariance(b))


def test_brought_variances_go_by_name_in_any_order_and_in_the_layers_own_layout():
    model, inputs = family_case("gpt2")
    weight, bias = normal(seeded(), 16, 48).exp().float(), torch.arange(48.0)
    variances = {"score.weight": 0.5, "transformer.wte.weight": 1.0}
    variances |= {"transformer.h.0.attn.c_attn.bias": bias, "transformer.h.0.attn.c_attn.weight": weight}
    problem = replace(problem_for(mlp(4, 3), "categorical"), runner=model, val=model.encode(inputs).encoded)
    found = calibrant.SinglePass(variances=variances).posterior(problem)
    values, head = found.posteriors
    assert torch.equal(values.spectrum, torch.cat([weight.T, bias[:, None]], 1)[32:])
    assert torch.equal(head.spectrum, torch.full((3, 16), 0.5))
    assert "1 of the 4 parameters are not used, such as transformer.wte.weight" in found.warnings[0]
    assert len(calibrant.SinglePass(variances=variances, blocks=1).posterior(problem).posteriors) == 1


def test_a_dict_and_a_file_give_the_same_result_and_plain_settings(tmp_path):
    module, x = mlp(4, 5, 3), normal(seeded(), 60, 4)
    variances = {name: 0.01 * weight.detach().abs() for name, weight in module.named_parameters()}
    save_file(variances, path := tmp_path / "ivon.safetensors")
    methods = {
        "dict": calibrant.SinglePass(variances=variances),
        "file": calibrant.SinglePass(variances=path),
    }
    result = calibrant.compare(module, val=(x, module(x).argmax(1)), methods=methods, detector="none")
    one, other = (json.loads(json.dumps(result.results))["methods"][label] for label in methods)
    assert one["metrics"] == other["metrics"]
    assert (one["settings"]["variances"], other["settings"]["variances"]) == (
        "a dict of 4 parameters",
        str(path),
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"variances": "absent.safetensors"}, "Cannot read the variances absent.safetensors"),
        ({"variances": __file__}, "Cannot read the variances"),
        ({"variances": torch.ones(3)}, "dict of tensors by parameter name"),
        ({"variances": {"0.bias": "wide"}}, "0.bias are not numbers"),
        ({"variances": {"0.bias": -torch.ones(5)}}, "0.bias are negative"),
        ({"variances": {"0.bias": torch.full((5,), torch.inf)}}, "NaN or infinite"),
        ({"variances": {"module.0.bias": 1.0}}, "'module.0.bias', but the model has no such parameter"),
        ({"variances": {"0.weight": torch.ones(4, 5)}}, r"shape \(4, 5\), but the parameter has \(5, 4\)"),
        ({"variances": {"0.bias": 1.0}, "blocks": 0}, "None of the variances"),
        ({"variances": {"0.bias": 1.0}, "prior_precision": 1.0}, "replaces the Laplace fit"),
    ],
)
def test_bad_variances_are_refused(settings, message):
    with pytest.raises(calibrant.InputError, match=message):
        calibrant.SinglePass(**settings).check(open_model(mlp(4, 5, 3)), TensorInputs({"0": X}))
