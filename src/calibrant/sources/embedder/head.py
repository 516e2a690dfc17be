"""A ridge head on frozen features."""

from itertools import compress

import torch
from torch import Tensor

from calibrant.core.encoded import Encoded, with_intercept
from calibrant.core.errors import InputError
from calibrant.core.likelihood import likelihood_of
from calibrant.core.privacy import FEWEST_ROWS, distinct_rows, rare_outputs, without_rare
from calibrant.core.ridge import fit_ridge
from calibrant.core.task import Task
from calibrant.data import assign_folds

_PENALTIES = (1e4, 3e3, 1e3, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0)
_BIAS_PENALTY = 0.01  # keeps a class with no rows finite


def fit_head(task: Task, train: Encoded, seed: int) -> tuple[Tensor, tuple[str, ...]]:
    """The head, (width, features + 1), and the labels whose rows are too few to get weights of their own.

    A fifth of train chooses the penalty, so val stays fresh for the methods.
    """
    assert train.features is not None and train.groups is not None
    likelihood, mean = likelihood_of(task), train.features.float().mean(0)
    features = train.features.float() - mean
    dense = likelihood.dense(train.y, features.new_empty(0, task.width))
    centre = dense.mean(0) if task.kind == "regression" else 0.0
    rare = rare_outputs(dense[distinct_rows(features)]) & (task.kind != "regression")
    if (~rare).sum() < 1 + likelihood.coupled:
        raise InputError(
            f"A head needs at least {FEWEST_ROWS} distinct train rows of each label. Give more rows."
        )
    held = torch.from_numpy(assign_folds(train.groups.numpy(), train.y.numpy(), 5, seed) == 0)

    def fit(rows: Tensor | slice, penalty: float, start: Tensor | None) -> Tensor:
        return fit_ridge(
            likelihood, features[rows], dense[rows] - centre, penalty, bias_penalty=_BIAS_PENALTY, start=start
        )

    best, weights, least = _PENALTIES[0], None, torch.inf
    for penalty in () if held.all() else _PENALTIES:
        tried = fit(~held, penalty, weights)
        loss = (
            likelihood.loss(with_intercept(features[held]) @ tried.float().T, dense[held] - centre)
            .sum()
            .item()
        )
        if loss >= least:
            break
        best, weights, least = penalty, tried, loss
    weights = without_rare(fit(slice(None), best, weights), rare, likelihood.coupled)
    weights[:, -1] += centre - weights[:, :-1] @ mean.double()
    return weights.float(), tuple(compress(task.labels, rare.tolist()))
