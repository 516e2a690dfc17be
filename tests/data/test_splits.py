import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrant.data import assign_folds, group_ids, overlap_warnings


def test_groups_join_through_duplicates():
    ids = ["a", "b", "b", "c", "d", "e"]
    assert group_ids(ids, None).tolist() == [0, 1, 1, 2, 3, 4]
    assert group_ids(ids, ["x", "x", "y", "y", "", ""]).tolist() == [0, 0, 0, 0, 1, 2]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 4)), min_size=1), st.integers(2, 6))
def test_groups_stay_whole_and_no_fold_is_empty(rows, n_folds):
    groups, targets = np.array(rows).T
    folds = assign_folds(groups, targets, n_folds, seed=0)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    assert set(folds) == set(range(min(n_folds, len(set(groups)))))


def spread(folds):
    return np.ptp(np.bincount(folds, minlength=5))


@pytest.mark.parametrize("kind", ["multiclass", "multilabel", "regression"])
def test_strata_and_sizes_are_level(kind):
    rng = np.random.default_rng(0)
    if kind == "multiclass":
        targets = rng.integers(0, 77, 503)
        strata = [targets == label for label in range(77)]
    elif kind == "multilabel":
        targets = (rng.random((503, 3)) < [0.5, 0.02, 0.3]).astype(np.float32)
        strata = [targets[:, 1] == 1]
    else:
        targets = rng.lognormal(size=(503, 1))
        strata = [targets[:, 0] > np.quantile(targets, 0.9)]
    folds = assign_folds(np.arange(503), targets, 5, seed=1)
    assert max(spread(folds), *(spread(folds[stratum]) for stratum in strata)) <= 1
    assert (folds == assign_folds(np.arange(503), targets, 5, seed=1)).all()
    assert (folds != assign_folds(np.arange(503), targets, 5, seed=2)).any()


def test_mixed_groups_are_balanced():
    rng = np.random.default_rng(0)
    groups, targets = rng.integers(0, 300, 3000), rng.choice(3, 3000, p=[0.8, 0.17, 0.03])
    folds = assign_folds(groups, targets, 5, seed=0)
    assert spread(folds) <= 30
    assert spread(folds[targets == 2]) <= 3


def test_overlap_counts_the_later_splits_rows():
    warnings = overlap_warnings({"train": ["a", "b"], "val": ["c"], "test": ["a", "a", "d"]})
    assert warnings == ["2 of the 3 test rows also occur in train, which can flatter the results."]
