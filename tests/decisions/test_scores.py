import pytest
import torch
from sklearn.covariance import EmpiricalCovariance
from sklearn.neighbors import NearestNeighbors

from calibrant.decisions.ood.aggregators import aggregate, one_class
from calibrant.decisions.ood.prototypes import fit_prototypes
from calibrant.decisions.ood.scores import Cosine, Depth, Energy, Mahalanobis, MaxSoftmax, Whitening
from tests.decisions.worlds import seeded

MIXING = torch.randn(6, 6, generator=seeded(0)) + 3 * torch.eye(6)
REFERENCES = torch.randn(200, 6, generator=seeded(1)) @ MIXING + 5
NEW = 4 * torch.randn(300, 6, generator=seeded(2)) + 5


def score(scorer, states):
    return scorer.score(states, one_class(states))


def test_unshrunk_mahalanobis_is_scikit_learns_and_affine_invariant():
    scorer = Mahalanobis.fit(REFERENCES, one_class(REFERENCES), shrinkage=0)
    expected = EmpiricalCovariance().fit(REFERENCES.double()).mahalanobis(NEW.double())
    assert score(scorer, NEW).numpy() == pytest.approx(expected, rel=1e-4)
    assert score(scorer, REFERENCES).mean() == pytest.approx(6, rel=1e-5)
    moved = Mahalanobis.fit(REFERENCES @ MIXING - 7, one_class(REFERENCES), shrinkage=0)
    assert score(moved, NEW @ MIXING - 7).numpy() == pytest.approx(expected, rel=1e-3)


def test_mahalanobis_takes_the_nearest_class_under_the_pooled_covariance():
    classes = torch.arange(200) % 2 * 3
    states = (REFERENCES + classes[:, None]).double()
    means = [states[classes == label].mean(0) for label in (0, 3)]
    precision = sum(states[classes == label].T.cov(correction=0) / 2 for label in (0, 3)).inverse()
    expected = torch.stack([((NEW - mean) @ precision * (NEW - mean)).sum(1) for mean in means]).amin(0)
    assert torch.allclose(
        score(Mahalanobis.fit(states, classes, shrinkage=0), NEW).double(), expected, rtol=1e-4
    )


@pytest.mark.parametrize(("rows", "rank"), [(200, 6), (200, 2), (4, 6)])
def test_whitening_matches_dense_algebra_at_any_rank(rows, rank):
    residuals = 1e3 * REFERENCES[:rows].double()
    values, basis = torch.linalg.eigh(residuals.T @ residuals / rows)
    kept = rank if rows == 200 else 0  # Four rows share no axis.
    if kept < 6:
        values[: 6 - kept] = values[: 6 - kept].mean()
    expected = NEW.double() @ (basis * (values + 0.1 * values.mean()).rsqrt()) @ basis.T
    assert torch.allclose(Whitening.fit(residuals, 0.1, rank)(NEW).double(), expected, atol=1e-8, rtol=1e-4)


def test_cosine_is_the_nearest_means_distance_less_one():
    clumps = 20 * torch.eye(6)[:4, None] + torch.randn(4, 30, 6, generator=seeded(4))
    means = torch.nn.functional.normalize(clumps, dim=2).mean(1)
    distances, _ = NearestNeighbors(n_neighbors=1, metric="cosine").fit(means).kneighbors(NEW)
    assert score(Cosine.fit(clumps.flatten(0, 1)), NEW).numpy() == pytest.approx(
        distances[:, 0] - 1, abs=5e-4
    )


def test_depth_in_one_dimension():
    states = torch.tensor([1.0, 2, 3, 4, 10, 20]).repeat_interleave(5)[:, None]
    depth = Depth.fit(states, torch.tensor([0, 0, 0, 0, 2, 2]).repeat_interleave(5), seed=0)
    assert score(depth, torch.tensor([[2.5], [1.5], [10]])).tolist() == [-0.5, -0.25, 0]
    assert depth.score(torch.full((4, 1), 15.0), torch.tensor([0, 1, 2, 9])).tolist() == [0, 0, -0.5, 0]


def test_a_small_class_borrows_the_depth_of_all():
    classes = (torch.arange(200) < 3).long()
    borrowed = Depth.fit(REFERENCES, classes, seed=0).score(NEW, one_class(NEW) + 1)
    assert torch.equal(borrowed, score(Depth.fit(REFERENCES, one_class(REFERENCES), seed=0), NEW))


def test_depth_from_quantiles_is_near_the_exact_one():
    states = torch.randn(3000, 6, generator=seeded(3)) * 4 + 5
    depth = Depth.fit(states, one_class(states), seed=0)
    below = ((states @ depth.directions)[:, None] < NEW[:20] @ depth.directions).float().mean(0)
    assert torch.allclose(score(depth, NEW[:20]), -torch.minimum(below, 1 - below).mean(1), atol=1 / 256)


def test_logit_baselines():
    logits = NEW - 5
    assert torch.allclose(score(MaxSoftmax(True), logits).neg().sigmoid(), logits.softmax(1).amax(1))
    assert torch.allclose(score(MaxSoftmax(False), logits).neg().sigmoid(), logits.abs().sigmoid().prod(1))
    assert score(MaxSoftmax(False), torch.tensor([[50.0], [-60]])).tolist() == [-50, -60]
    assert torch.allclose(score(Energy(True), logits), -logits.exp().sum(1).log(), atol=1e-6)
    assert torch.allclose(score(Energy(False), logits), -logits.exp().log1p().sum(1))
    pair = torch.cat([-logits[:, :1], logits[:, :1]], 1) / 2
    assert torch.allclose(score(Energy(False), logits[:, :1]), score(Energy(True), pair))


def test_the_default_score_matches_its_formula_in_float64():
    states = REFERENCES[:50]  # They make one prototype, and share two axes.
    scorer = fit_prototypes({"1": states}, one_class(states), seed=0)["1"]
    unit, new = (torch.nn.functional.normalize(rows.double()) for rows in (states, NEW))
    values, basis = torch.linalg.eigh(unit.T.cov(correction=0))
    values[:4] = values[:4].mean()
    covariance = basis * values @ basis.T
    root = torch.linalg.cholesky((covariance + covariance.diag().mean() * torch.eye(6)).inverse())
    cosines = torch.cosine_similarity(
        ((new - unit.mean(0) / 2) @ root)[:, None], (unit.mean(0, keepdim=True) / 2) @ root, 2
    )
    low, high = scorer.low, scorer.high
    lengths = states.norm(dim=1).log().sort().values
    assert (
        2 * lengths[0] - lengths[1] < low < lengths[1] and lengths[-2] < high < 2 * lengths[-1] - lengths[-2]
    )
    length = 3 * NEW.norm(dim=1)
    expected = -cosines.amax(1) + (length.log() - high).relu() + (low - length.log()).relu()
    assert torch.allclose(score(scorer, 3 * NEW).double(), expected, atol=5e-4)


@pytest.mark.parametrize(("name", "expected"), [("mean", 4), ("median", 2.5), ("min", 1), ("max", 10)])
def test_the_simple_aggregators(name, expected):
    assert aggregate(name, torch.zeros(2, 4), torch.tensor([[3.0, 1, 10, 2]]), seed=0).item() == expected
