import copy
import json
import math

import numpy as np
import pytest
import torch
from torch import nn

import calibrant
from calibrant.commands.audit_tempering import bounds
from calibrant.commands.audit_tempering.posterior import GridPoint
from calibrant.commands.audit_tempering.subjects import head_subject, network_subject
from calibrant.core.likelihood import Categorical
from calibrant.models import open_model, tensor_rows
from tests.methods.problems import conjugate, head_problem, normal, seeded

VECTOR = {"divergence": 100, "n": 10_000, "delta": 0.05}


def test_bounds_match_the_test_vectors():
    assert bounds.catoni_bound(0.1, **VECTOR, temperature=1) == pytest.approx(0.165212, abs=1e-6)
    assert bounds.catoni_bound(0.1, **VECTOR, temperature=0.451) == pytest.approx(0.148462, abs=1e-6)
    assert bounds.alquier_bound(0.1, **VECTOR, temperature=1) == pytest.approx(0.235300, abs=1e-6)
    assert bounds.kl_bound(0.1, **VECTOR) == pytest.approx(0.149830, abs=1e-6)
    for draws, upper, bound in ((1000, 0.133679, 0.188881), (100, 0.224298, 0.289372)):
        error = bounds.monte_carlo_error(0.1, draws, 0.01)
        assert (error, bounds.kl_bound(error, **VECTOR)) == pytest.approx((upper, bound), abs=1e-6)


def test_the_kl_inverse_and_its_link_to_catoni():
    assert bounds.kl_inverse(0, 0.3) == pytest.approx(1 - math.exp(-0.3))
    assert all(q <= bounds.kl_inverse(q, 0.1) <= q + math.sqrt(0.05) for q in np.linspace(0, 1, 11))
    lowest = min(bounds.catoni_bound(0.1, **VECTOR, temperature=t) for t in np.linspace(0.3, 0.6, 301))
    assert lowest == pytest.approx(bounds.kl_inverse(0.1, (100 - math.log(0.05)) / 10_000), abs=1e-6)
    assert bounds.holdout_bound(0, 59, 0.05) == pytest.approx(1 - 0.05 ** (1 / 59))


def test_bounds_rise_with_kl_and_error_and_fall_with_rows():
    base = bounds.all_bounds(0.1, 10, 1000, 0.05)
    for worse in ((0.2, 10, 1000), (0.1, 50, 1000), (0.1, 10, 200)):
        assert all(value > base[name] for name, value in bounds.all_bounds(*worse, 0.05).items())


def test_bounds_cover_an_overfitted_choice_where_the_holdout_bound_does_not():
    rng, n, hypotheses, risk = np.random.default_rng(0), 100, 200, 0.3
    best = rng.binomial(n, risk, (200, hypotheses)).min(1)
    found = [bounds.all_bounds(errors / n, math.log(hypotheses), n, 0.05) for errors in best]
    assert all(np.mean([one[name] < risk for one in found]) <= 0.05 for name in found[0])
    assert np.mean([bounds.holdout_bound(errors, n, 0.05) < risk for errors in best]) > 0.5


def covariance_of(setting, subject):
    identity = torch.eye(subject.size).double().view(-1, *subject.weights[0].shape)
    root = setting.shifts(subject, [identity])[0].flatten(1)
    return root.T @ root


@pytest.mark.parametrize("structure", ["isotropic", "diagonal", "kronecker"])
def test_the_divergence_matches_torch_and_a_hot_posterior_is_the_prior(structure):
    problem = head_problem("categorical")
    subject, setting = (
        head_subject(problem.likelihood, problem.head, problem.train),
        GridPoint(structure, 0.5, 3),
    )
    zero, prior = torch.zeros(12).double(), 0.5 * torch.eye(12).double()
    gaussians = (
        torch.distributions.MultivariateNormal(zero, c) for c in (covariance_of(setting, subject), prior)
    )
    assert setting.divergence(subject) == pytest.approx(torch.distributions.kl_divergence(*gaussians).item())
    torch.testing.assert_close(covariance_of(GridPoint(structure, 0.5, 1e-14), subject), prior)


def test_linear_regression_has_the_tempered_conjugate_covariance():
    problem = head_problem("gaussian")
    subject, exact = (
        head_subject(problem.likelihood, problem.head, problem.train),
        conjugate(problem, 2, 7)[1],
    )
    torch.testing.assert_close(covariance_of(GridPoint("kronecker", 0.5, 7), subject), exact)
    isotropic = covariance_of(GridPoint("isotropic", 0.5, 7), subject)
    torch.testing.assert_close(isotropic, torch.eye(4).double() / exact.inverse().diag().mean())


def small_network():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = [
            nn.Conv2d(1, 2, 2, padding=1),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(32, 4, bias=False),
        ]
        return nn.Sequential(*layers, nn.Tanh(), nn.Linear(4, 3)).double().requires_grad_(False)


def opened(module, x):
    model = open_model(module)
    rows = model.encode(tensor_rows(x, "train", labelled=False)[0]).encoded
    return network_subject(Categorical(), model.affine_layers(), rows, lambda logits: logits), rows


def test_a_networks_curvature_matches_the_dense_gauss_newton_matrix():
    module, x = small_network(), normal(seeded(), 20, 1, 3, 3)
    subject, rows = opened(module, x)
    jacobians = torch.func.jacrev(lambda p: torch.func.functional_call(module, p, x))(
        dict(module.named_parameters())
    )
    probs = module(x).softmax(-1)
    hessian = probs.diag_embed() - probs[:, :, None] * probs[:, None]
    for layer, found in zip("035", subject.curvatures["diagonal"], strict=True):
        parts = [
            j.reshape(20, 3, len(found.eigenvalues), -1) for name, j in jacobians.items() if name[0] == layer
        ]
        jacobian = torch.cat(parts, -1)
        torch.testing.assert_close(
            found.eigenvalues, torch.einsum("nkoi,nkl,nloi->oi", jacobian, hessian, jacobian)
        )
    head = head_subject(Categorical(), subject.weights[-1], rows).curvatures["kronecker"][0]
    torch.testing.assert_close(subject.curvatures["kronecker"][-1].eigenvalues, head.eigenvalues)


def test_a_draw_runs_the_nonlinear_network_and_leaves_it_as_it_was():
    module, x = small_network(), normal(seeded(), 20, 1, 3, 3)
    subject, rows = opened(module, x)
    shifts, moved = [normal(seeded(1), 1, *w.shape) for w in subject.weights], copy.deepcopy(module)
    for layer, (shift,) in zip((moved[0], moved[3], moved[5]), shifts, strict=True):
        layer.weight += shift[:, : layer.weight[0].numel()].view_as(layer.weight)
        if layer.bias is not None:
            layer.bias += shift[:, -1]
    torch.testing.assert_close(subject.forward_on(rows)(shifts)[0], moved(x))
    torch.testing.assert_close(module(x), rows.logits)


def labelled(module, count, seed):
    x = 3 * normal(seeded(seed), count, 1, 3, 3)
    return x, torch.multinomial((module(x) * 20).softmax(-1), 1, generator=seeded(seed))[:, 0]


@pytest.mark.parametrize("weights", ["head", "all"])
def test_the_audit_certifies_on_unseen_rows_and_writes_its_report(weights, tmp_path):
    module = small_network()
    train, fresh, test = labelled(module, 100, 1), labelled(module, 300, 2), labelled(module, 2000, 3)
    val = tuple(torch.cat([a[:20], b]) for a, b in zip(train, fresh, strict=True))
    with torch.inference_mode():
        result = calibrant.audit_tempering(
            module, train=train, val=val, weights=weights, draws=4, out=tmp_path
        )
    results = json.loads((tmp_path / "results.json").read_text())
    certificate, true_error = results["certificate"], (module(test[0]).argmax(1) != test[1]).double().mean()
    assert (certificate["n"], certificate["confidence"]) == (300, 0.95)
    assert true_error < certificate["holdout_bound"] < certificate["error_bound"] < true_error + 0.25
    assert len(results["sweep"]) == len(result.table) == 3 * 6 * 9
    coldest = [point for point in results["sweep"] if point["structure"] == "isotropic"][8]
    assert coldest["nll"] == pytest.approx(results["controls"]["map"]["nll"], abs=1e-3)
    assert "Gibbs classifier" in (tmp_path / "report.html").read_text() and "Gibbs" in result._repr_html_()


def test_the_audit_refuses_rows_that_the_model_saw():
    module = small_network()
    train = labelled(module, 100, 1)
    with pytest.raises(calibrant.InputError, match="neither trained nor selected on, and there are 0"):
        calibrant.audit_tempering(module, train=train, val=(train[0][:50], train[1][:50]))
