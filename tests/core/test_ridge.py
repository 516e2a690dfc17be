import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression, Ridge
from torch.nn.functional import one_hot

from calibrant.core.encoded import with_intercept
from calibrant.core.likelihood import Bernoulli, Categorical, Gaussian
from calibrant.core.ridge import fit_ridge, softened


@pytest.mark.parametrize("columns", [4, 90])
@pytest.mark.parametrize("warm", [False, True])
def test_each_likelihood_matches_scikit_learn(columns, warm):
    generator = np.random.default_rng(0)
    raw = generator.normal(size=(80, columns))
    y = torch.from_numpy(raw[:, :3] + generator.normal(size=(80, 3)))
    features = torch.from_numpy(raw * np.geomspace(0.01, 50, columns) + 7)
    scaled, logistic = stats.zscore(raw), LogisticRegression(C=1 / 3, tol=1e-10, max_iter=1000)

    def predicted(likelihood, dense):
        start = fit_ridge(likelihood, features, dense, 30.0) if warm else None
        weights = fit_ridge(likelihood, features, dense, 3.0, start=start)
        return likelihood.link(with_intercept(features) @ weights.T).numpy()

    expected = logistic.fit(scaled, y.argmax(1)).predict_proba(scaled)
    assert predicted(Categorical(), one_hot(y.argmax(1))) == pytest.approx(expected, abs=1e-4)
    expected = logistic.fit(scaled, y[:, 0] > 0).predict_proba(scaled)[:, 1]
    assert predicted(Bernoulli(), y > 0)[:, 0] == pytest.approx(expected, abs=1e-4)
    expected = Ridge(3.0).fit(scaled, y).predict(scaled)
    assert predicted(Gaussian(torch.ones(3)), y) == pytest.approx(expected, abs=1e-4)


def test_a_start_at_the_answer_needs_no_further_work():
    features = torch.randn(50, 3, generator=torch.Generator().manual_seed(0)).double() * 5 + 2
    features[:, 2] = 1
    best = fit_ridge(Bernoulli(), features, features[:, :1] > 0, 1.0)
    again = fit_ridge(Bernoulli(), features, features[:, :1] > 0, 1.0, start=best, tolerance=1e9)
    torch.testing.assert_close(again, best, atol=1e-4, rtol=0)


def test_one_outcome_and_a_constant_feature_give_a_finite_fit():
    targets = softened(torch.ones(8, dtype=torch.bool))[:, None]
    ((weight, bias),) = fit_ridge(Bernoulli(), torch.ones(8, 1).double(), targets, 0.1)
    assert (weight.item(), bias.sigmoid().item()) == pytest.approx((0, 0.9), abs=1e-4)
