from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import calibrant
from calibrant.core.encoded import Encoded, with_intercept
from calibrant.core.likelihood import Bernoulli, Categorical
from calibrant.core.method import SharedWork
from calibrant.methods.crossfit import cross_fit
from calibrant.methods.registry import ENTRIES
from calibrant.methods.stack.families import Logits, family_of
from calibrant.methods.stack.members import PRECISIONS, fit_depth, unit_vectors
from calibrant.methods.stack.pool import PENALTY, fit_pool
from calibrant.scoring.selection import select_method
from tests.methods.problems import LIKELIHOODS, draw_targets, fitted, mean_nll, normal, problem_of, seeded


def world(kind, *, signal, val=400, train=800, seed=0):
    """An overconfident model that misses a part of the truth, which layer "b" holds if `signal`."""
    generator, likelihood = seeded(seed), LIKELIHOODS[kind]
    width = 1 if kind == "gaussian" else 3
    hidden = normal(generator, 8, width) * 0.7 * signal

    def split(count):
        layers = {name: normal(generator, count, 8) for name in "abc"}
        known = 1.5 * normal(generator, count, width)
        targets = draw_targets(likelihood, known + layers["b"] @ hidden, generator)
        return Encoded(known * (1 if kind == "gaussian" else 2), layers=layers, targets=targets)

    return problem_of(likelihood, split(val), train=split(train) if train else None), split(3000)


@pytest.mark.parametrize("kind", LIKELIHOODS)
@pytest.mark.parametrize("train", [800, 0])
def test_the_layer_with_the_signal_gets_the_weight(kind, train):
    problem, test = world(kind, signal=True, train=train)
    fit = fitted(calibrant.Stack(), problem)
    shares = {n: sum(m["weight"] for m in fit.diagnostics["members"] if m["layer"] == n) for n in "abc"}
    assert shares["b"] > 2 * max(shares["a"], shares["c"])
    assert (
        mean_nll(fit.predictor, problem, test)
        < mean_nll(calibrant.Temperature().fit(problem), problem, test) - 0.05
    )


@pytest.mark.parametrize("kind", LIKELIHOODS)
@pytest.mark.parametrize("train", [800, 0])
def test_noise_layers_tie_with_temperature_on_fresh_rows(kind, train):
    problem, test = world(kind, signal=False, train=train)
    stack, temperature = (
        mean_nll(m.fit(problem), problem, test) for m in (calibrant.Stack(), calibrant.Temperature())
    )
    assert stack == pytest.approx(temperature, abs=0.02)


@pytest.mark.parametrize("signal", [False, True])
def test_selection_on_a_hundred_rows_is_no_worse_than_temperature(signal):
    losses = []
    for seed in range(20):
        problem, test = world("categorical", signal=signal, val=100, train=200, seed=seed)
        fits = {
            name: cross_fit(ENTRIES[name].build({}), problem)
            for name in ("map", "temperature", "matrix", "stack")
        }
        rows = {name: problem.likelihood.nll(fit.out_of_fold, problem.val.y) for name, fit in fits.items()}
        chosen = select_method(rows, rows, torch.arange(100), 1).name
        losses.append(
            np.subtract(*(mean_nll(fits[n].fit.predictor, problem, test) for n in (chosen, "temperature")))
        )
    assert np.mean(losses) <= 2 * np.std(losses, ddof=1) / 20**0.5


@pytest.mark.parametrize("train", [200, 0])
def test_no_row_is_scored_by_anything_that_saw_its_label(train):
    problem, _ = world("categorical", signal=True, val=100, train=train)
    held = problem.folds == 2
    changed = replace(problem.val, targets=torch.where(held, (problem.val.y + 1) % 3, problem.val.y))
    before, after = (
        cross_fit(calibrant.Stack(), replace(problem, val=val, shared=SharedWork())).out_of_fold.mean
        for val in (problem.val, changed)
    )
    assert torch.equal(before[held], after[held]) and not torch.allclose(before[~held], after[~held])


def depth_on(likelihood, states, targets, width):
    family = Logits(likelihood)
    coded = family.code(targets, torch.zeros(1, width))
    return fit_depth("x", states, coded, family, torch.arange(len(states)), 4, 10), family


def test_a_probe_is_ridge_logistic_regression_with_its_laplace_variance():
    generator = seeded()
    states = (normal(generator, 500, 6) @ normal(generator, 6, 6)).float()
    targets = torch.bernoulli(states[:, :1].sigmoid(), generator=generator)
    depth, family = depth_on(Bernoulli(), states, targets, 1)
    members, spreads = depth.opinions(Encoded(targets, layers={"x": states}), family)
    x = with_intercept((states - states.mean(0)) / states.std(0, correction=0))
    reference = LogisticRegression(C=1 / PRECISIONS[-1], fit_intercept=False, tol=1e-8).fit(x, targets[:, 0])
    logits = torch.tensor(reference.decision_function(x.numpy())).float()
    last = len(PRECISIONS) - 1
    torch.testing.assert_close(members[last, :, 0], logits, atol=0.05, rtol=0)
    hessian = (logits.sigmoid() * (-logits).sigmoid()).mean() * x.T @ x + PRECISIONS[-1] * torch.eye(7)
    torch.testing.assert_close(
        spreads[last, :, 0].square(), (x @ hessian.inverse() * x).sum(1), atol=0, rtol=0.02
    )


def test_a_vote_is_kernel_weighted_nearest_neighbours():
    generator = seeded()
    states, queries, targets = (
        normal(generator, 60, 6).float(),
        normal(generator, 9, 6).float(),
        torch.arange(60) % 3,
    )
    depth, _ = depth_on(Categorical(), states, targets, 3)
    components = (queries - depth.centre) @ depth.projection
    neighbours = KNeighborsClassifier(6, weights=lambda d: np.exp(-d / 0.2), metric="cosine")
    expected = neighbours.fit(depth.bank.keys.float(), depth.bank.moments.long().argmax(1)).predict_proba(
        unit_vectors(components, depth.bank.whitening)
    )
    np.testing.assert_allclose(depth.bank.votes(components, (0.2,))[0], expected, atol=2e-3)


def test_the_pool_matches_a_bounded_optimiser():
    generator = seeded()
    members = normal(generator, 4, 500, 3).float()
    targets = draw_targets(Categorical(), members[0] + 2 * members[1] - members[2], generator)
    family, units = Logits(Categorical()), members.square().mean((1, 2)).sqrt()

    def loss(w):
        w = torch.tensor(w)
        fit = torch.nn.functional.cross_entropy(
            torch.tensordot(w, members.double(), 1), targets, reduction="sum"
        )
        return (fit + PENALTY * (w * units)[1:].square().sum()).item()

    weights = fit_pool(family, members, family.code(targets, members))[0]
    np.testing.assert_allclose(weights, minimize(loss, np.ones(4), bounds=[(0, None)] * 4).x, atol=0.01)
    assert weights[2] == 0


def test_gaussians_pool_by_precision_with_the_right_derivatives():
    family = family_of(LIKELIHOODS["gaussian"], torch.tensor([[-1.0], [1.0]]))
    pooled = torch.tensor([[1 / 1 + 4 / 0.5, 1 / 1 + 1 / 0.5]], dtype=torch.float64)  # N(1, 1) and N(4, 0.5)
    prediction = family.prediction(pooled, pooled[None])
    assert (prediction.mean.item(), prediction.variance.item()) == pytest.approx((3, 1 / 3))

    def loss(point):
        return -torch.distributions.Normal(point[0] / point[1], point[1].rsqrt()).log_prob(torch.tensor(2.0))

    torch.testing.assert_close(
        family.gradient(pooled, torch.tensor([[2.0]]))[0], torch.func.grad(loss)(pooled[0])
    )
    hessian = family.hessian_product(pooled, torch.eye(2).double()[:, None])[:, 0]
    torch.testing.assert_close(hessian, torch.autograd.functional.hessian(loss, pooled[0]))


def test_epistemic_uncertainty_grows_away_from_the_training_rows():
    problem, test = world("gaussian", signal=True)
    stack = calibrant.Stack().fit(problem)
    far = replace(test, layers={name: 10 * states for name, states in test.layers.items()})
    assert stack.predict(far).epistemic.mean() > 5 * stack.predict(test).epistemic.mean() > 0


def test_the_bank_is_bounded():
    generator = seeded()

    def split(count):  # a checkerboard, which only a vote can learn
        states = normal(generator, count, 2)
        return Encoded(
            torch.zeros(count, 1), layers={"a": states}, targets=(states.prod(1, True) > 0).double()
        )

    problem = problem_of(Bernoulli(), split(300), train=split(500))
    stack = calibrant.Stack(bank_size=200).fit(problem)
    assert 15 < len(stack.depths[0].bank.keys) <= 20 and mean_nll(stack, problem) < 0.4
