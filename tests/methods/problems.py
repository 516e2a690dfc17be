"""Small synthetic problems whose truth is known."""

import torch

from calibrant.core.encoded import Encoded, with_intercept
from calibrant.core.likelihood import Bernoulli, Categorical, Gaussian
from calibrant.core.method import Problem
from calibrant.methods.posterior.landscape import PosteriorKey

NOISE = 0.25
LIKELIHOODS = {
    "categorical": Categorical(),
    "bernoulli": Bernoulli(),
    "gaussian": Gaussian(torch.tensor([NOISE], dtype=torch.float64)),
}


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def normal(generator, *shape):
    return torch.randn(*shape, generator=generator, dtype=torch.float64)


def draw_targets(likelihood, logits, generator):
    if isinstance(likelihood, Categorical):
        return torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0]
    if isinstance(likelihood, Bernoulli):
        return torch.bernoulli(logits.sigmoid(), generator=generator)
    return logits + likelihood.noise.sqrt() * normal(generator, *logits.shape)


def problem_of(likelihood, val, **parts):
    return Problem(likelihood, val, torch.arange(len(val)) % 5, **parts)


def scores_problem(kind, rows=400, width=3, distort=lambda z: z, seed=0):
    """Labels drawn from calibrated logits, which the model then reports distorted."""
    generator, likelihood = seeded(seed), LIKELIHOODS[kind]
    logits = 2 * normal(generator, rows, width)
    return problem_of(
        likelihood, Encoded(distort(logits), targets=draw_targets(likelihood, logits, generator))
    )


def head_problem(kind, rows=200, features=3, width=None, seed=0):
    """Correlated features with a mean, as a trunk gives them, under a head that is near the truth."""
    generator, likelihood = seeded(seed), LIKELIHOODS[kind]
    width = width or (3 if kind == "categorical" else 1)
    mixing = torch.eye(features) + 0.5 * normal(generator, features, features) / features**0.5
    truth = normal(generator, width, features + 1) / features**0.5
    head = truth + 0.05 * normal(generator, *truth.shape)

    def split(count):
        x = normal(generator, count, features) @ mixing + 0.5
        targets = draw_targets(likelihood, with_intercept(x) @ truth.T, generator)
        return Encoded(with_intercept(x) @ head.T, x, targets=targets)

    return problem_of(likelihood, split(200), train=split(rows), head=head)


def landscape_of(problem, precision=1.0, tempering=1.0, structure=None):
    return PosteriorKey(None, precision, tempering).at_mode(problem, structure)


def conjugate(problem, precision=1.0, tempering=1.0):
    """The exact posterior mean and covariance of a one-output Gaussian head."""
    x, y = problem.train.design(), problem.train.y[:, 0]
    covariance = torch.linalg.inv(tempering * x.T @ x / NOISE + precision * torch.eye(x.shape[1]))
    return covariance @ (tempering * x.T @ y / NOISE + precision * problem.head[0]), covariance


def fitted(method, problem):
    return method.prepare(problem)(problem.all_folds)


def mean_nll(predictor, problem, rows=None):
    rows = rows or problem.val
    return problem.likelihood.nll(predictor.predict(rows), rows.y).mean().item()
