"""The samplers and the other approximations, against exact posteriors."""

from dataclasses import dataclass, replace

import pytest
import torch

import calibrant
from calibrant.core.errors import NotApplicable
from calibrant.methods.posterior.convergence import effective_sample_size, split_r_hat
from calibrant.methods.posterior.gradients import MinibatchGradient
from calibrant.methods.posterior.swag import swag_draws
from tests.methods.problems import NOISE, conjugate, head_problem, landscape_of, normal, seeded

DRAWS = 2000
# Many chains, each giving one draw, make the draws independent and their standard errors exact.
INDEPENDENT = {"chains": DRAWS, "draws": DRAWS, "burn_in": 60, "min_steps": 4, "max_steps": 4}


def draws_of(method, landscape):
    return method.approximate(landscape, seeded()).predictor.weights.flatten(1).double()


def assert_gaussian(draws, mean, covariance, allowance=0.0):
    """Within four standard errors once whitened. `allowance` is the variance that minibatch noise may add."""
    white = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), (draws - mean).T, upper=False)
    error = 4 / len(draws) ** 0.5
    assert white.mean(1).abs().max() < error
    assert (white.cov() - torch.eye(len(mean))).abs().max() < 2**0.5 * error + allowance


@pytest.mark.parametrize("sampler", [calibrant.SGHMC, calibrant.SGLD])
@pytest.mark.parametrize(("rows", "batch"), [(200, 16), (200, 64), (6400, 16), (6400, 64)])
def test_langevin_samplers_match_the_conjugate_posterior(sampler, rows, batch):
    problem = head_problem("gaussian", rows=rows)
    assert_gaussian(
        draws_of(sampler(batch_size=batch, **INDEPENDENT), landscape_of(problem)), *conjugate(problem)
    )


@pytest.mark.parametrize("sampler", [calibrant.SGHMC, calibrant.SGLD])
@pytest.mark.parametrize(("rows", "batch"), [(200, 64), (1000, 32)])
def test_they_match_it_through_noisy_gradients_too(sampler, rows, batch):
    """With inexact curvature the batch carries the whole Hessian, so a lost factor n would show.

    Chains share their batches, so here the draws are spread over time.
    """
    problem = head_problem("gaussian", rows=rows)
    method = sampler(batch_size=batch, chains=50, draws=DRAWS, burn_in=100, min_steps=2000, max_steps=2000)
    assert_gaussian(draws_of(method, landscape_of(problem, structure="diagonal")), *conjugate(problem), 0.1)


def test_the_check_fails_a_sampler_with_the_wrong_noise():
    @dataclass(frozen=True, kw_only=True)
    class TooHot(calibrant.SGLD):
        def walk(self, landscape, *arguments):
            return (
                landscape.point + 1.2 * (w - landscape.point) for w in super().walk(landscape, *arguments)
            )

    problem = head_problem("gaussian")
    with pytest.raises(AssertionError):
        assert_gaussian(draws_of(TooHot(**INDEPENDENT), landscape_of(problem)), *conjugate(problem), 0.1)


@pytest.mark.parametrize("sampler", [calibrant.HMC, calibrant.SGHMC])
def test_tempering_narrows_the_posterior(sampler):
    problem = head_problem("gaussian")
    draws = draws_of(sampler(**INDEPENDENT | {"burn_in": 20}), landscape_of(problem, 50, 4))
    assert_gaussian(draws, *conjugate(problem, 50, 4))


def quadrature(problem):
    """The posterior mean and covariance of a two-weight logistic model, on a grid."""
    grid = torch.cartesian_prod(*[torch.linspace(-6, 6, 241).double()] * 2)
    logits = grid @ problem.train.design().T
    fit = torch.distributions.Bernoulli(logits=logits).log_prob(problem.train.y.T).sum(1)
    mass = (fit - (grid - problem.head).square().sum(1) / 2).softmax(0)
    return mass @ grid, grid.T.cov(aweights=mass, correction=0)


@pytest.mark.parametrize("sampler", [calibrant.HMC, calibrant.SGHMC, calibrant.SGLD])
def test_samplers_match_quadrature_on_a_small_logistic_model(sampler):
    problem = head_problem("bernoulli", rows=15, features=1)
    assert_gaussian(draws_of(sampler(**INDEPENDENT), landscape_of(problem)), *quadrature(problem))


@pytest.mark.parametrize("sampler", [calibrant.SGHMC, calibrant.SGLD])
def test_small_batches_agree_with_hmc(sampler):
    landscape = landscape_of(head_problem("bernoulli", rows=3200))
    exact = draws_of(calibrant.HMC(chains=20, draws=3000, min_steps=150), landscape)
    draws = draws_of(sampler(batch_size=32, chains=20, draws=1000, min_steps=400), landscape)
    assert_gaussian(draws, exact.mean(0), exact.T.cov(), 0.1)


@pytest.mark.parametrize("structure", ["full", "kronecker"])
def test_the_minibatch_gradient_is_the_energys_on_average(structure):
    landscape = landscape_of(head_problem("categorical"), 2, 3, structure)
    position = 3 * normal(seeded(), 1, 3, 4)
    shift, estimate = landscape.displace(position), MinibatchGradient(landscape, seeded())
    weights = (landscape.point + shift).requires_grad_()
    exact = landscape.whiten(torch.autograd.grad(landscape.energy(weights)[0].sum(), weights)[0])
    torch.testing.assert_close(estimate(position, shift, 200), exact)
    sampled = torch.stack([estimate(position, shift, 20) for _ in range(400)])
    assert ((sampled.mean(0) - exact).abs() <= 4 * sampled.std(0) / 20 + 1e-9).all()


def test_samplers_report_their_convergence_and_warn_without_it():
    landscape = landscape_of(head_problem("categorical"))
    good = calibrant.SGHMC().approximate(landscape, seeded())
    assert good.diagnostics["r_hat"] <= 1.05 and good.diagnostics["ess"] > 50 and not good.warnings
    assert len(good.predictor.weights) == 64
    stuck = calibrant.SGLD(step_size=1e-4, max_steps=50).approximate(landscape, seeded())
    assert stuck.diagnostics["r_hat"] > 2 and "had not mixed" in stuck.warnings[0]


def test_only_on_a_costly_head_do_hopeless_chains_stop_early(monkeypatch):
    landscape, stuck = (
        landscape_of(head_problem("categorical")),
        calibrant.SGLD(step_size=1e-4, max_steps=200),
    )
    assert stuck.approximate(landscape, seeded()).diagnostics["steps"] == 200
    monkeypatch.setattr("calibrant.methods.posterior.chains._COSTLY", 1)
    fit = stuck.approximate(landscape, seeded())
    assert fit.diagnostics["steps"] == 80 and "Raise max_steps" in fit.warnings[0]
    assert not calibrant.SGHMC().approximate(landscape, seeded()).warnings


@pytest.mark.parametrize("memory", [0.0, 0.6, 0.9])
def test_effective_sample_size_of_an_autoregressive_chain(memory):
    trace = normal(seeded(), 4000, 4, 20)
    for step in range(1, len(trace)):
        trace[step] += memory * trace[step - 1]
    assert effective_sample_size(trace).mean().item() == pytest.approx(
        16000 * (1 - memory) / (1 + memory), 0.08
    )
    assert split_r_hat(trace).max() < 1.02


def test_r_hat_sees_chains_that_sit_apart():
    trace = normal(seeded(), 4000, 2, 1) + torch.tensor([[-1.0], [1.0]])
    assert split_r_hat(trace).item() == pytest.approx((1 + 4 / 3) ** 0.5, rel=0.03)


def test_mean_field_has_the_exact_mean_and_the_precisions_diagonal():
    problem = head_problem("gaussian")
    mean, covariance = conjugate(problem)
    head = calibrant.Variational().approximate(landscape_of(problem), seeded()).predictor
    torch.testing.assert_close(head.mean[0], mean, atol=1e-5, rtol=0)
    torch.testing.assert_close(head.spectrum[0], 1 / torch.linalg.inv(covariance).diag(), atol=0, rtol=1e-3)


def test_mean_field_is_near_quadrature_on_a_logistic_model():
    problem = head_problem("bernoulli", rows=15, features=1)
    mean, covariance = quadrature(problem)
    head = calibrant.Variational().approximate(landscape_of(problem), seeded()).predictor
    assert ((head.mean[0] - mean) / covariance.diag().sqrt()).abs().max() < 0.05
    torch.testing.assert_close(head.spectrum[0], 1 / torch.linalg.inv(covariance).diag(), atol=0, rtol=0.1)


@pytest.mark.parametrize("rank", [4, 50])
def test_swag_draws_have_the_stated_covariance(rank):
    iterates = normal(seeded(1), 10, 3) @ normal(seeded(2), 3, 3) + 2
    deviations = (iterates - iterates.mean(0))[-rank:]
    expected = iterates.var(0, correction=0).diag() / 2 + deviations.T @ deviations / (
        2 * (len(deviations) - 1)
    )
    assert_gaussian(swag_draws(iterates, rank, 40_000, seeded())[:20_000], iterates.mean(0), expected)


def test_swags_iterates_spread_about_as_the_posterior_does():
    problem = head_problem("gaussian", rows=2000)
    mean, covariance = conjugate(problem)
    draws = draws_of(calibrant.SWAG(snapshots=400, rank=400, draws=4000), landscape_of(problem))
    white = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), (draws - mean).T, upper=False)
    # A step of 1/4 widens SGD's spread by 1/(1 − 1/8), and 400 snapshots pin a variance down to about 8%.
    assert white.mean(1).abs().max() < 0.3 and (white.var(1) * 7 / 8 - 1).abs().max() < 0.32


def test_anchored_members_have_the_closed_form_spread():
    problem = head_problem("gaussian", rows=10)
    mean, covariance = conjugate(problem, 5)
    draws = draws_of(calibrant.HeadEnsemble(members=4000), landscape_of(problem, 5))
    assert_gaussian(draws[:2000], mean, 5 * covariance @ covariance)


def test_each_bootstrap_member_is_a_weighted_ridge_fit():
    problem, method = head_problem("gaussian"), calibrant.Bootstrap(members=3)
    landscape = landscape_of(problem)
    counts = method.perturb(landscape.energy, seeded()).counts
    assert counts.sum(0).tolist() == [200] * 3 and 0.25 < (counts == 0).double().mean() < 0.45
    for member, count in zip(draws_of(method, landscape), counts.T, strict=True):
        resampled = replace(problem, train=problem.train.take(torch.repeat_interleave(count.long())))
        torch.testing.assert_close(member, conjugate(resampled)[0], atol=1e-4, rtol=0)


def test_head_dropout_has_the_closed_form_variance():
    problem = head_problem("gaussian")
    logits = calibrant.MCDropout(rate=0.3, draws=20_000).fit(problem).outputs(problem.val, None)
    expected = 0.3 / 0.7 * problem.val.features.square() @ problem.head[:, :-1].square().T
    torch.testing.assert_close(logits.var(0), expected, atol=0, rtol=0.05)
    assert ((logits.mean(0) - problem.val.logits).abs() < 4 * (expected / 20_000).sqrt()).all()


def test_head_dropout_does_not_apply_without_dropout():
    with pytest.raises(NotApplicable, match="no dropout"):
        calibrant.MCDropout().fit(head_problem("categorical"))


def test_a_deep_ensemble_averages_probabilities_not_logits():
    base = head_problem("categorical")
    val = replace(base.val, members=base.val.logits[:, None] + normal(seeded(), 200, 2, 3))
    predictor = calibrant.DeepEnsemble().fit(replace(base, val=val))
    each = (predictor.sharpness * torch.cat([val.logits[:, None], val.members], 1)).softmax(-1)
    prediction = predictor.predict(val)
    torch.testing.assert_close(prediction.mean, each.mean(1))
    torch.testing.assert_close(prediction.aleatoric, torch.distributions.Categorical(each).entropy().mean(1))


def test_a_mixture_of_gaussians_follows_the_law_of_total_variance():
    likelihood = head_problem("gaussian").likelihood
    prediction = likelihood.mixture(torch.tensor([[[1.0]], [[3.0]]]))
    assert (prediction.mean.item(), prediction.epistemic.item(), prediction.total.item()) == (2, 1, 1 + NOISE)
