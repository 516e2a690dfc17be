"""The Laplace approximation against fixed values, scikit-learn, finite differences and its own limits."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF

from calibrant.methods.fusion.classifier import Classifier, expected_sigmoid, fit_sharpness, left_out
from calibrant.methods.fusion.exact import ExactEvidence, exact_posterior, find_mode
from calibrant.methods.fusion.kernel import FusionRows, Kernel, squared_distances
from calibrant.methods.fusion.low_rank import LowRankEvidence, low_rank_posterior
from tests.commands.fuse.worlds import double, labelled, points

ROWS = FusionRows(
    double([-2, -1, 0, 1, 2, -1.5, 0.5, 1.5])[:, None],
    double([0, 0, 1, 1, 1, 0, 0, 1])[:, None],
    torch.arange(8) > 4,
    torch.arange(8),
)
KERNEL = Kernel(cheap_variance=2.0, cheap_length=1.0, rho=0.8, gap_variance=0.5, gap_length=2.0)
GRID = torch.linspace(-3, 3, 7, dtype=torch.float64)[:, None]
TUNED = ("cheap_variance", "cheap_length", "rho", "gap_variance", "gap_length")


def exact(rows, given=None):
    return ExactEvidence(rows, given, tolerance=1e-10)


def covariance(kernel, rows):
    return kernel.between(squared_distances(rows.x, rows.x), rows.gold, rows.gold)


def as_one_source(rows):
    return replace(rows, gold=torch.zeros_like(rows.gold))


def scikit(rows, variance, length):
    fitted = GaussianProcessClassifier(variance * RBF(length), optimizer=None)
    return fitted.fit(rows.x.numpy(), rows.y[:, 0].numpy())


def test_the_worked_example():
    rho = double(0.8).requires_grad_()
    evidence = exact(ROWS)(replace(KERNEL, rho=rho))
    assert evidence.item() == pytest.approx(-5.258261, abs=1e-6)
    assert torch.autograd.grad(evidence, rho)[0].item() == pytest.approx(-0.092714, abs=1e-6)
    posterior, zero = exact_posterior(KERNEL, ROWS), double([[0.0]])
    mean, variance = posterior.latent(zero)
    assert mean.item() == pytest.approx(-0.132017, abs=1e-6)
    assert variance.item() == pytest.approx(0.946329, abs=1e-6)
    assert Classifier(posterior, 1.0).predict(zero).mean.item() == pytest.approx(0.472523, abs=1e-6)
    noise_free = replace(posterior, reduction=covariance(KERNEL, ROWS).inverse()[None])  # K⁻¹ in place of R
    assert noise_free.latent(zero)[1].item() == pytest.approx(0.020, abs=1e-3)


def test_unrelated_sources_are_two_separate_classifiers():
    kernel, gold = replace(KERNEL, rho=0.0), ROWS.take(ROWS.gold)
    parts = scikit(ROWS.take(~ROWS.gold), 2.0, 1.0), scikit(gold, 0.5, 2.0)
    expected = sum(part.log_marginal_likelihood_value_ for part in parts)
    assert expected == pytest.approx(-5.405464, abs=1e-6)
    assert exact(ROWS)(kernel).item() == pytest.approx(expected, abs=1e-7)
    posterior = exact_posterior(kernel, ROWS)
    alone = exact_posterior(Kernel(0.5, 2.0), as_one_source(gold))
    torch.testing.assert_close(posterior.latent(GRID), alone.latent(GRID))
    probs = Classifier(posterior, 1.0).predict(GRID).mean[:, 0]
    np.testing.assert_allclose(probs, parts[1].predict_proba(GRID.numpy())[:, 1], atol=5e-4)


def test_identical_sources_are_one_pooled_classifier():
    kernel, pooled = replace(KERNEL, rho=1.0, gap_variance=0.0), scikit(ROWS, 2.0, 1.0)
    assert exact(ROWS)(kernel).item() == pytest.approx(pooled.log_marginal_likelihood_value_, abs=1e-7)
    probs = Classifier(exact_posterior(kernel, ROWS), 1.0).predict(GRID).mean[:, 0]
    np.testing.assert_allclose(probs, pooled.predict_proba(GRID.numpy())[:, 1], atol=5e-4)


def test_flipping_the_cheap_labels_and_rho_changes_nothing():
    flipped = replace(ROWS, y=torch.where(ROWS.gold[:, None], ROWS.y, 1 - ROWS.y))
    mirror = replace(KERNEL, rho=-0.8)
    torch.testing.assert_close(exact(flipped)(mirror), exact(ROWS)(KERNEL))
    found, expected = exact_posterior(mirror, flipped), exact_posterior(KERNEL, ROWS)
    torch.testing.assert_close(found.latent(GRID), expected.latent(GRID))


def test_the_larger_form_with_a_latent_gap_has_the_same_evidence():
    """ξ = [f_cheap at all rows, δ at the gold rows] is independent a priori, and f = Aξ."""
    distances = squared_distances(ROWS.x, ROWS.x)
    prior = torch.block_diag(KERNEL.cheap(distances), KERNEL.gap(distances[5:, 5:]))
    mixing = torch.cat([torch.diag(KERNEL.loading(ROWS.gold)), torch.eye(8).double()[:, 5:]], 1)
    y, xi = ROWS.y[:, 0], torch.zeros(11).double()
    for _ in range(30):
        p = (mixing @ xi).sigmoid()
        hessian = prior.inverse() + mixing.T @ torch.diag(p * (1 - p)) @ mixing
        xi = xi + torch.linalg.solve(hessian, mixing.T @ (y - p) - torch.linalg.solve(prior, xi))
    fit = torch.where(y > 0, p, 1 - p).log().sum() - xi @ torch.linalg.solve(prior, xi) / 2
    torch.testing.assert_close(exact(ROWS)(KERNEL), fit - (prior @ hessian).logdet() / 2)


@pytest.mark.parametrize("variance", [2.0, 1e3])
@pytest.mark.parametrize("guess", [None, 30.0])
def test_the_mode_is_a_fixed_point_from_any_start(variance, guess):
    rows = labelled(10, 30)
    prior, y = covariance(replace(KERNEL, cheap_variance=variance, rho=5.0), rows), rows.y[:, 0]
    mode = find_mode(prior, torch.zeros_like(y), y, guess and guess * (1 - 2 * y))
    torch.testing.assert_close(mode.latent, prior @ (y - mode.latent.sigmoid()), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["exact", "low-rank", "conditional"])
def test_gradients_match_finite_differences(kind):
    """They would not if the mode were held still."""
    rows, names = labelled(8, 22), TUNED
    rows = replace(rows, y=torch.cat([rows.y, (rows.x[:, 1:] > 0).double()], 1))
    kernel = replace(KERNEL, cheap_length=0.6, cheap_offset=1.0, gap_offset=2.0)
    if kind == "conditional":
        evidence = exact(rows.take(rows.gold), exact_posterior(kernel, rows.take(~rows.gold)))
        names = TUNED[2:]
    for name in names:

        def at(value, name=name):
            fresh = {"exact": exact(rows), "low-rank": LowRankEvidence(rows, rows.sample(10, 0))}
            return (fresh.get(kind) or evidence)(replace(kernel, **{name: value}))

        value = double(getattr(kernel, name)).requires_grad_()
        slope = (at(value.item() + 1e-3) - at(value.item() - 1e-3)).item() / 2e-3
        assert torch.autograd.grad(at(value), value)[0].item() == pytest.approx(slope, rel=1e-3, abs=1e-4)


def test_an_item_with_both_labels_is_two_rows_and_may_repeat():
    twice = ROWS.take(torch.tensor([0, 1, 2, 2, 2, 3, 5, 5, 7]))
    twice = replace(twice, gold=torch.arange(9) > 3)
    kernel = replace(KERNEL, rho=1.0, gap_variance=0.0)
    assert torch.linalg.matrix_rank(covariance(kernel, twice)) == 6
    expected = scikit(twice, 2.0, 1.0).log_marginal_likelihood_value_
    assert exact(twice)(kernel).item() == pytest.approx(expected, abs=1e-7)
    assert LowRankEvidence(twice, twice)(kernel).item() == pytest.approx(expected, abs=1e-4)


def test_low_rank_is_exact_at_full_rank_and_close_below_it():
    assert LowRankEvidence(ROWS, ROWS)(KERNEL).item() == pytest.approx(-5.258261, abs=1e-5)
    found, expected = low_rank_posterior(KERNEL, ROWS, ROWS), exact_posterior(KERNEL, ROWS)
    torch.testing.assert_close(found.latent(GRID), expected.latent(GRID), atol=1e-4, rtol=0)
    rows, x = labelled(40, 200), points(50, 9)
    found, expected = low_rank_posterior(KERNEL, rows, rows.sample(60, 0)), exact_posterior(KERNEL, rows)
    torch.testing.assert_close(found.latent(x), expected.latent(x), atol=0.01, rtol=0)


def test_conditioning_in_two_steps_is_close_to_doing_it_at_once():
    rows, x, kernel = labelled(30, 300), points(50, 9), replace(KERNEL, rho=3.0)
    late = torch.arange(330) < 40  # the gold rows, and a few cheap ones
    summary = low_rank_posterior(kernel, rows.take(~late), rows.take(~late).sample(40, 0))
    found, expected = exact_posterior(kernel, rows.take(late), summary), exact_posterior(kernel, rows)
    torch.testing.assert_close(found.latent(x), expected.latent(x), atol=0.02, rtol=0.04)
    assert (summary.latent(x)[0] - expected.latent(x)[0]).abs().max() > 0.2


@pytest.mark.parametrize("mean", [-12.0, 0.3, 4.0])
@pytest.mark.parametrize("variance", [1e-4, 0.99, 1.01, 30.0, 1e4])
def test_the_predictive_integral(mean, variance):
    def integrand(f):  # by parts: the logistic density times the chance of lying above it
        return special.expit(f) * special.expit(-f) * special.ndtr((mean - f) / math.sqrt(variance))

    expected = integrate.quad(integrand, -50, 50, points=[mean - 0.1, mean + 0.1])[0]
    assert expected_sigmoid(double([mean]), double([variance])).item() == pytest.approx(expected, abs=1e-7)


def test_epistemic_uncertainty_is_the_mutual_information():
    posterior = exact_posterior(replace(KERNEL, rho=2.0), ROWS)
    prediction, (mean, variance) = Classifier(posterior, 1.0).predict(GRID), posterior.latent(GRID)
    quantiles = stats.norm.ppf((np.arange(4000) + 0.5) / 4000)
    noise = stats.bernoulli.entropy(special.expit(mean.numpy() + variance.sqrt().numpy() * quantiles)).mean(1)
    np.testing.assert_allclose(prediction.epistemic, prediction.total.numpy() - noise, atol=2e-4)


def test_leaving_one_out_matches_fitting_without_it():
    rows, kernel = labelled(25, 30), replace(KERNEL, rho=2.0, gap_variance=3.0, gap_length=0.5)
    gold, posterior = rows.take(rows.gold), exact_posterior(kernel, rows)
    refits = [exact_posterior(kernel, rows.take(torch.arange(55) != row)) for row in range(25)]
    expected = torch.cat(
        [expected_sigmoid(*fit.latent(x[None])) for fit, x in zip(refits, gold.x, strict=True)]
    )
    assert (left_out(posterior, gold) - expected).abs().max() < 0.03
    assert (expected_sigmoid(*posterior.latent(gold.x)) - expected).abs().max() > 0.15


def test_sharpness_recovers_a_known_factor():
    logits = 4 * points(4000, 0, 1)
    y = (torch.rand(4000, 1, generator=torch.Generator().manual_seed(1)) < logits.sigmoid()).double()
    assert fit_sharpness((logits / 3).sigmoid(), y, 1.0) == pytest.approx(3, rel=0.1)
