from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.stats import multivariate_normal

import calibrant
from calibrant.core.encoded import Encoded, with_intercept
from calibrant.core.errors import NotApplicable
from calibrant.core.likelihood import Bernoulli, Categorical
from calibrant.methods.posterior.curvature import choose_structure, fit_curvature
from calibrant.methods.posterior.landscape import PosteriorKey
from calibrant.methods.sharpness import Candidate
from tests.methods.problems import (
    NOISE,
    conjugate,
    fitted,
    head_problem,
    landscape_of,
    mean_nll,
    normal,
    problem_of,
    seeded,
)


def autograd_hessian(problem):
    design, head = problem.train.design(), problem.head

    def loss(flat):
        logits = design @ flat.view_as(head).T
        if problem.likelihood.coupled:
            return torch.nn.functional.cross_entropy(logits, problem.train.y, reduction="sum")
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, problem.train.y, reduction="sum")

    return torch.autograd.functional.hessian(loss, head.flatten())


def dense_structure(problem, structure):
    hessian, (k, d) = autograd_hessian(problem), problem.head.shape
    if structure == "kronecker":
        design = problem.train.design()
        outputs = hessian.view(k, d, k, d)[:, -1, :, -1] / len(design)  # the bias block is ΣΛ
        return torch.kron(outputs.contiguous(), design.T @ design)
    masks = {"full": 1, "blocks": torch.kron(torch.eye(k), torch.ones(d, d)), "diagonal": torch.eye(k * d)}
    return hessian * masks[structure]


@pytest.mark.parametrize("kind", ["categorical", "bernoulli"])
@pytest.mark.parametrize("structure", ["full", "blocks", "kronecker", "diagonal"])
def test_logit_variances_and_draws_match_dense_algebra(kind, structure):
    problem = head_problem(kind, width=3)
    covariance = torch.linalg.inv(3 * dense_structure(problem, structure) + 2 * torch.eye(12))
    centring = torch.eye(3).double() - problem.likelihood.coupled / 3
    jacobians = torch.stack([torch.kron(centring, row[None]) for row in problem.val.design()])
    expected = torch.einsum("nkp,pq,nkq->nk", jacobians, covariance, jacobians)

    method = calibrant.Laplace(curvature=structure, prior_precision=2, tempering=3)
    torch.testing.assert_close(method.fit(problem).outputs(problem.val, None)[1], expected)
    root = (
        method.locate(problem, PosteriorKey(None, 2, 3))
        .displace(torch.eye(12).double().view(12, 3, 4))
        .flatten(1)
    )
    torch.testing.assert_close(root.T @ root, covariance)


def test_bernoulli_blocks_are_the_whole_hessian():
    problem = head_problem("bernoulli", width=3)
    torch.testing.assert_close(dense_structure(problem, "blocks"), autograd_hessian(problem))


def test_regression_matches_the_conjugate_predictive():
    problem = head_problem("gaussian")
    mean, covariance = conjugate(problem)
    head = calibrant.Laplace().approximate(landscape_of(problem), seeded()).predictor
    prediction, x = head.predict(problem.val), problem.val.design()
    torch.testing.assert_close(prediction.mean[:, 0], x @ mean)
    torch.testing.assert_close(prediction.epistemic, (x @ covariance * x).sum(1))
    torch.testing.assert_close(prediction.aleatoric, torch.full_like(prediction.total, NOISE))


def test_doubling_the_tempering_equals_doubling_the_rows():
    problem = head_problem("categorical")
    doubled = problem_of(
        problem.likelihood, problem.val, train=problem.train.take(torch.arange(400) % 200), head=problem.head
    )
    cold = calibrant.Laplace(prior_precision=1, tempering=2).fit(problem).predict(problem.val)
    torch.testing.assert_close(
        cold.mean, calibrant.Laplace(prior_precision=1).fit(doubled).predict(problem.val).mean
    )


def test_the_prior_precision_maximises_the_exact_evidence_on_val():
    base = head_problem("gaussian", features=8)
    head = base.head + 0.1 * normal(seeded(1), 1, 9)
    problem = problem_of(base.likelihood, replace(base.val, logits=base.val.design() @ head.T), head=head)
    landscape = PosteriorKey(problem.all_folds, None, 1.0).start(problem)
    x, noise = problem.val.design().numpy(), landscape.energy.likelihood.noise.item()
    residual = problem.val.y[:, 0].numpy() - x @ landscape.point[0].numpy()
    best = minimize_scalar(
        lambda u: -multivariate_normal(cov=x @ x.T / np.exp(u) + noise * np.eye(200)).logpdf(residual),
        bounds=(0, 9),
    )
    assert landscape.energy.precision == pytest.approx(np.exp(best.x), rel=0.07)


def test_the_prior_precision_on_train_is_mackays_fixed_point():
    problem = head_problem("bernoulli", features=8)
    precision = PosteriorKey(None, None, 1.0).start(problem).energy.precision
    eigenvalues = torch.linalg.eigvalsh(autograd_hessian(problem))
    determined = (eigenvalues / (eigenvalues + precision)).sum()
    assert precision == pytest.approx((determined / problem.head.square().sum()).item(), rel=0.08)


def test_probit_is_close_to_quadrature():
    nodes, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(61))
    mean, variance = torch.cartesian_prod(torch.linspace(-5, 5, 11), torch.tensor([0, 0.5, 4, 9])).double().T
    exact = (mean[:, None] + variance.sqrt()[:, None] * nodes).sigmoid() @ weights / weights.sum()
    assert (Bernoulli().gaussian(mean[:, None], variance[:, None]).mean[:, 0] - exact).abs().max() < 0.02


@pytest.mark.parametrize("structure", ["full", "blocks", "kronecker", "diagonal"])
def test_a_shift_shared_by_all_classes_changes_nothing(structure):
    problem = head_problem("categorical")
    head = calibrant.Laplace(curvature=structure, prior_precision=0.1).fit(problem)
    shifted = replace(head, mean=head.mean + 5 * normal(seeded(), 1, 4))
    for part in ("mean", "epistemic"):
        torch.testing.assert_close(*(getattr(one.predict(problem.val), part) for one in (head, shifted)))


def test_sampled_and_probit_predictives_agree():
    problem = head_problem("bernoulli", rows=30)
    probit, sampled = (
        method.approximate(landscape_of(problem), seeded()).predictor.predict(problem.val)
        for method in (calibrant.Laplace(), calibrant.Laplace(predictive="sampled", draws=4000))
    )
    assert (probit.mean - sampled.mean).abs().max() < 0.015
    assert probit.epistemic.mean().item() == pytest.approx(sampled.epistemic.mean().item(), rel=0.4)


def test_the_scale_search_finds_the_minimum_of_the_shipped_predictive():
    problem = head_problem("categorical", rows=20)
    fit = fitted(calibrant.Laplace(prior_precision=1), problem)
    best = minimize_scalar(lambda s: mean_nll(replace(fit.predictor, sharpness=s), problem), bounds=(0.1, 10))
    assert fit.predictor.sharpness == pytest.approx(best.x, rel=0.01)
    assert Candidate(problem, fit).search(torch.arange(200), 20.0)[0] == pytest.approx(best.fun, abs=1e-4)


def test_a_calibrated_model_with_wide_features_is_not_flattened():
    problem = head_problem("categorical", rows=40, features=200)
    laplace = calibrant.Laplace().fit(problem)
    assert mean_nll(laplace, problem) <= 1.01 * mean_nll(calibrant.MAP().fit(problem), problem)
    assert laplace.predict(problem.val).epistemic.min() > 0


@pytest.mark.parametrize("structure", ["full", "blocks", "kronecker", "diagonal"])
def test_singular_and_badly_scaled_features_still_give_probabilities(structure):
    generator = seeded()
    x = (1e3 * normal(generator, 10, 20)).repeat(1, 2).float()
    head = (1e-4 * normal(generator, 3, 41)).float()
    rows = Encoded(with_intercept(x) @ head.T, x, targets=torch.arange(10) % 3)
    problem = problem_of(Categorical(), rows, train=rows, head=head)
    prediction = calibrant.Laplace(curvature=structure, prior_precision=1e-8).fit(problem).predict(rows)
    torch.testing.assert_close(prediction.mean.sum(1), torch.ones(10).double())
    assert prediction.epistemic.isfinite().all()


def test_memory_decides_the_structure_before_any_work():
    assert choose_structure("auto", Categorical(), 3, 385) == "full"
    assert choose_structure("auto", Bernoulli(), 28, 769) == "blocks"
    assert choose_structure("auto", Bernoulli(), 1000, 769) == "kronecker"
    assert choose_structure("auto", Categorical(), 50_000, 769) == "diagonal"
    with pytest.raises(NotApplicable, match=r"769,000 weights needs 13,\d+\.\d GiB"):
        choose_structure("full", Categorical(), 1000, 769)


def test_a_thousand_classes_need_no_jacobian():
    generator = seeded()
    design, head = (
        with_intercept(normal(generator, 32, 768)).float(),
        normal(generator, 1000, 769).float() / 30,
    )
    curvature = fit_curvature("kronecker", Categorical(), design, design @ head.T)
    variance = curvature.variance(design, 1 / (curvature.eigenvalues[None] + 1), True)
    assert variance.shape == (1, 32, 1000) and (variance > 0).all()
