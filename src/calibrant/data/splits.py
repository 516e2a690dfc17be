"""Folds that keep related rows together, and overlap between splits."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

_MOST_BINS = 10


def group_ids(ids: Sequence[str], groups: Sequence[str] | None) -> np.ndarray:
    """Number the sets of rows linked by equal ids or equal groups. A blank group links nothing."""
    content = pd.factorize(np.array(ids, dtype=object))[0].astype(np.int64)
    if groups is None or not len(content):
        return content
    names = np.array(groups, dtype=object)
    linked = names != ""
    ends = content[linked], len(content) + pd.factorize(names[linked])[0]
    graph = sparse.coo_array((np.ones(linked.sum()), ends), shape=(2 * len(content),) * 2)
    return pd.factorize(connected_components(graph, directed=False)[1][content])[0].astype(np.int64)


def assign_folds(groups: np.ndarray, targets: np.ndarray, n_folds: int, seed: int) -> np.ndarray:
    """Each row's fold, from 0. Groups stay whole, strata spread evenly, and no fold is empty.

    Groups of several rows go first, largest first, each to the fold that has least of its strata. Single
    rows then level each stratum. Ties go to the smallest fold. Too few groups give fewer folds.
    """
    rng = np.random.default_rng(seed)
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if not len(sizes):
        return np.zeros(0, np.int64)
    n_folds = min(n_folds, len(sizes))
    _, stratum, stratum_sizes = np.unique(_strata(targets, n_folds), return_inverse=True, return_counts=True)
    counts, totals = np.zeros((len(stratum_sizes), n_folds)), np.zeros(n_folds)
    fold_of = np.zeros(len(sizes), np.int64)

    held = sparse.csr_array((np.ones(len(group)), (group, stratum)))
    shares = held.data / stratum_sizes[held.indices]
    several = rng.permutation(np.flatnonzero(sizes > 1))
    for index in several[np.argsort(-sizes[several], kind="stable")].tolist():
        span = slice(held.indptr[index], held.indptr[index + 1])
        strata = held.indices[span]
        fold = fold_of[index] = np.lexsort((totals, shares[span] @ counts[strata]))[0]
        counts[strata, fold] += held.data[span]
        totals[fold] += sizes[index]

    alone = rng.permutation(np.flatnonzero(sizes[group] == 1))
    for index, positions in sorted(pd.Series(alone).groupby(stratum[alone]).indices.items()):
        order = np.argsort(totals, kind="stable")
        levels = counts[index, order, None] + np.arange(len(positions))  # a fold's count as it takes each row
        folds = order[np.argsort(levels, axis=None, kind="stable")[: len(positions)] // len(positions)]
        fold_of[group[alone[positions]]] = folds
        totals += np.bincount(folds, minlength=n_folds)
    return fold_of[group]


def _strata(targets: np.ndarray, n_folds: int) -> np.ndarray:
    """The class, the rarest positive label, or a quantile bin of the first target."""
    if targets.ndim == 1 and targets.dtype.kind != "f":
        return targets
    targets = targets.reshape(len(targets), -1)
    positive = targets == 1
    if (positive | (targets == 0)).all():
        rarest_first = positive[:, np.argsort(positive.sum(0), kind="stable")]
        return np.where(positive.any(1), rarest_first.argmax(1), -1)
    bins = int(np.clip(len(targets) // n_folds, 1, _MOST_BINS))
    return np.searchsorted(np.quantile(targets[:, 0], np.arange(1, bins) / bins), targets[:, 0])


def overlap_warnings(ids_by_split: Mapping[str, Sequence[str]]) -> list[str]:
    """One warning for each two splits that share rows, counted in the later split."""
    sets = {name: set(ids) for name, ids in ids_by_split.items()}
    warnings = []
    for earlier, later in combinations(ids_by_split, 2):
        if shared := sum(row in sets[earlier] for row in ids_by_split[later]):
            warnings.append(
                f"{shared:,} of the {len(ids_by_split[later]):,} {later} rows also "
                f"{'occurs' if shared == 1 else 'occur'} in {earlier}, which can flatter the results."
            )
    return warnings
