"""Do 95% intervals hold the truth 95% of the time?"""

import math
import tracemalloc
from collections import Counter

import pytest
import torch
from pytest import approx
from scipy import stats

from calibrant.metrics import Scorer, reliability
from tests.metrics.samples import sample, stating, task_of, values

TRIALS = 100
LEAST_COVERAGE = 0.95 - 3 * math.sqrt(0.95 * 0.05 / TRIALS)


def width(estimate):
    return estimate["high"] - estimate["low"]


@pytest.mark.parametrize("sharpness", [1.0, 2.0])
def test_intervals_cover_the_population_value(sharpness):
    task, prediction, targets = sample("multiclass", rows=300_000, seed=TRIALS, sharpness=sharpness)
    truth = values(Scorer(task, targets, resamples=0).score(prediction))
    if sharpness == 1:
        truth |= {"ece": 0, "ece_equal_mass": 0, "ece_per_class": 0}
    covered = Counter()
    for seed in range(TRIALS):
        task, prediction, targets = sample("multiclass", rows=600, seed=seed, sharpness=sharpness)
        for key, estimate in (
            Scorer(task, targets, seed=seed, resamples=150).score(prediction).estimates.items()
        ):
            covered[key] += estimate["low"] <= truth[key] <= estimate["high"]
    assert {key: count for key, count in covered.items() if count < LEAST_COVERAGE * TRIALS} == {}


def test_ece_interval_excludes_zero_for_an_overconfident_model():
    task, prediction, targets = sample("multiclass", rows=2000, sharpness=2)
    ece = Scorer(task, targets).score(prediction).estimates["ece"]
    assert ece["low"] > ece["value"] / 2


def test_differences_are_paired():
    task, first, targets = sample("multiclass", rows=2000)
    second = sample("multiclass", rows=2000, sharpness=1.1)[1]
    scorer = Scorer(task, targets)
    difference = scorer.score(second).minus(scorer.score(first))
    gaps = (first.mean / second.mean).log().gather(1, targets[:, None])
    assert difference["nll"]["value"] == approx(gaps.mean().item())
    assert width(difference["nll"]) == approx(2 * 1.96 * gaps.std().item() / math.sqrt(2000), rel=0.12)
    assert difference["accuracy"] == approx({"value": 0, "low": -0.00184, "high": 0.00184}, abs=1e-5)
    assert difference["ece"]["value"] and difference["ece"]["low"] is difference["ece"]["high"] is None
    assert scorer.score(first).minus(scorer.score(first))["accuracy"] == {"value": 0, "low": 0, "high": 0}


@pytest.mark.parametrize("errors", [0, 1, 3, 10, 40])
def test_accuracy_near_1_reaches_down_to_the_exact_binomial_bound(errors):
    targets = (torch.arange(200) >= errors).float()[:, None]
    found = Scorer(task_of("binary"), targets, resamples=4000).score(stating([[0.99]] * 200)).estimates
    exact = stats.binomtest(errors, 200).proportion_ci().high
    assert 1 - found["accuracy"]["low"] == approx(exact, rel=0.12)
    assert found["ece"]["low"] == 0 or errors > 3


def test_copies_within_a_group_add_no_certainty():
    task, prediction, targets = sample("binary", rows=200)
    rows = torch.arange(200).repeat(9)
    once = Scorer(task, targets).score(prediction).estimates["nll"]
    grouped = Scorer(task, targets[rows], groups=rows * 7).score(prediction.take(rows)).estimates["nll"]
    loose = Scorer(task, targets[rows]).score(prediction.take(rows)).estimates["nll"]
    assert grouped == approx(once)
    counts = reliability(task, prediction.take(rows), targets[rows], rows)["count"]
    assert counts == reliability(task, prediction, targets)["count"]
    assert width(loose) == approx(width(once) / 3, rel=0.2)


def test_one_group_gives_no_interval():
    task, prediction, targets = sample("binary", rows=5)
    nll = Scorer(task, targets, groups=torch.zeros(5)).score(prediction).estimates["nll"]
    assert nll["value"] > 0 and nll["low"] is None and nll["high"] is None


def test_the_seed_alone_decides_the_intervals():
    task, prediction, targets = sample("multilabel")
    first, again, other = (Scorer(task, targets, seed=s).score(prediction).estimates for s in (1, 1, 2))
    assert first == again != other


def test_memory_does_not_grow_with_rows_times_resamples():
    task, prediction, targets = sample("binary", rows=400_000)
    tracemalloc.start()
    accuracy = Scorer(task, targets).score(prediction).estimates["accuracy"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    error = math.sqrt(accuracy["value"] * (1 - accuracy["value"]) / 400_000)
    assert width(accuracy) == approx(2 * 1.96 * error, rel=0.12)
