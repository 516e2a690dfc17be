import numpy as np
import pytest
import torch
from scipy import stats

from calibrant.decisions.certify import certify, fallback_test, independent_rows
from tests.decisions.worlds import binomial_slack, seeded


def all_right(rows, confidence=0.95, **options):
    scores = torch.rand(200 + rows, generator=seeded(0))
    return certify(scores[:200], torch.ones(200), scores[200:], torch.ones(rows), 0.95, confidence, **options)


def draw(error_rate, rows, seed):
    """Scores −u for uniform u, with an error rate that depends on u."""
    u, luck = torch.rand(2, rows, generator=seeded(seed), dtype=torch.float64)
    return -u, luck > error_rate(u)


def test_59_right_rows_are_the_first_to_certify_95_percent():
    assert all_right(59).answers(torch.tensor([-1e30, 0.5])).all()
    for rows in (0, 1, 58):
        refused = all_right(rows)
        assert (refused.certified, refused.rows_needed) == (False, 59)
        assert not refused.answers(torch.tensor([1e30])).any()
        assert "every row abstains" in refused.statement and "59" in refused.statement


@pytest.mark.parametrize("errors", range(8, 17))
def test_one_candidate_agrees_with_the_clopper_pearson_bound(errors):
    correct = torch.arange(350) >= errors
    certificate = certify(torch.zeros(0), torch.zeros(0), torch.zeros(350), correct, 0.95, 0.9)
    assert certificate.certified == (stats.beta.ppf(0.9, errors + 1, 350 - errors) <= 0.05)


def test_a_passed_test_hands_on_its_level_and_a_failed_one_loses_it():
    p_values = np.array([0.0, 0.01, 0.02, 0.08, 0.2, 0.0, 0.02, 0.0])
    levels = np.array([0, 0.02, 0, 0.07, 0, 0, 0.01, 0])
    assert np.flatnonzero(fallback_test(p_values, levels)).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("error_rate", "least_answered"),
    [
        (lambda u: 0.4 * u**5, 0.8),
        (lambda u: 0.051 + 0 * u, 0.0),
        (lambda u: torch.where((u < 0.03) | (u > 0.8), 0.3, 0.005), 0.7),
    ],
    ids=["rising", "always just too high", "overconfident at the top"],
)
def test_200_draws_miss_no_more_often_than_stated(error_rate, least_answered):
    grid = torch.linspace(0, 1, 10_001, dtype=torch.float64)
    misses, naive_misses, answered = 0, 0, 0.0
    for seed in range(200):
        scores, correct = draw(error_rate, 500, 1000 + seed)
        answers = certify(*draw(error_rate, 500, seed), scores, correct, 0.95, 0.9).answers(-grid)
        misses += bool(error_rate(grid)[answers].mean() > 0.05)
        answered += answers.double().mean().item() / 200
        ranked, order = scores.sort(descending=True)
        seems_fine = ranked[correct[order].cumsum(0) / torch.arange(1, 501) >= 0.95]
        naive_misses += len(seems_fine) > 0 and bool(error_rate(grid)[-grid >= seems_fine[-1]].mean() > 0.05)
    assert misses / 200 <= 0.1 + binomial_slack(0.1, 200) < naive_misses / 200
    assert answered >= least_answered


def test_an_increasing_transform_changes_nothing():
    (val, val_right), (holdout, right) = (draw(lambda u: 0.4 * u**5, 500, seed) for seed in (0, 1))
    plain = certify(val, val_right, holdout, right, 0.95, 0.9)
    moved = certify(val.exp(), val_right, holdout.exp(), right, 0.95, 0.9).answers(val.exp())
    assert plain.threshold not in val and torch.equal(moved, plain := plain.answers(val))
    assert 0.5 < plain.double().mean() < 1


def test_tied_scores_pass_or_fail_together():
    scores, correct = torch.ones(1000), torch.arange(1000) < 900
    certificate = certify(scores, correct, scores, correct, 0.95, 0.9)
    assert (certificate.certified, certificate.rows_needed) == (False, None)
    assert "lower the target" in certificate.statement


@pytest.mark.parametrize("never", [-torch.inf, torch.nan])
def test_rows_that_never_answer_do_not_count(never):
    correct = torch.arange(400) % 2 == 0
    scores = torch.where(correct, 1.0, never)
    assert torch.equal(certify(scores, correct, scores, correct, 0.95, 0.9).answers(scores), correct)


def test_copies_of_a_row_are_one_piece_of_evidence():
    groups = torch.arange(300) % 10
    assert all_right(300).certified
    assert (all_right(300, groups=groups).certified, all_right(300, groups=groups).rows) == (False, 10)
    picks = torch.stack([independent_rows(300, groups, seed) for seed in range(50)])
    assert (groups[picks].sort().values == torch.arange(10)).all()
    assert len(picks.unique()) > 200


def test_a_common_input_weighs_as_much_as_it_occurs():
    groups = torch.arange(1000).clamp_min(200)
    scores = torch.ones(1000)
    assert certify(scores, groups > 0, scores, groups != 201, 0.95, 0.9, groups=groups).certified
    refused = certify(scores, groups > 200, scores, groups != 200, 0.95, 0.9, groups=groups)
    assert (refused.certified, refused.rows_needed) == (False, None)


def test_the_rows_it_asks_for_are_usually_enough():
    def rate(u):
        return 0.02 + 0 * u

    val = draw(rate, 4000, 0)
    needed = certify(*val, *draw(rate, 20, 1), 0.95, 0.9).rows_needed
    enough = [certify(*val, *draw(rate, needed, seed), 0.95, 0.9).certified for seed in range(2, 102)]
    assert 0.55 < np.mean(enough) < 0.95
