"""Refuse labels that the model's outputs show to have been misread."""

import math
import shlex

import numpy as np
from scipy import stats
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import expit, log_softmax
from torch import Tensor

from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.data import Rows
from calibrant.data.cells import as_number, listed
from calibrant.sources.rows import Split

_LOG_LEVEL = math.log(1e-4)
_HIGH = 0.4  # of the way from chance to no mistakes
_BEYOND_LUCK = 0.6

Order = tuple[np.ndarray, str, float]
"""The output that each label fits, the figures that show it, and how far the fit is from chance to perfect."""


def check_reading(
    task: Task, split: Split, logits: Tensor, *, may_have_shifted: bool = False, doubted: bool = False
) -> list[str]:
    """Raise if the labels fit the task's `logits` far better in another order.

    Rows that may have shifted can truly turn a model round, so if their labels are names they get a warning.
    So does a model that is sure of nothing and only fair in the best order, as random weights can be.
    """
    rows, scores = split.rows, logits.double().numpy()
    if rows.targets is None or rows.coarse is not None or not scores.shape[1]:
        return []
    if task.options or task.judged or task.kind == "regression":
        return []
    found = (
        _by_ranking(scores, rows.targets > 0.5)
        if task.kind == "multilabel"
        else _by_accuracy(scores, rows.targets)
    )
    if found is None:
        return []
    order, figures, skill = found
    centred = scores - scores.mean(1, keepdims=True) if task.kind == "multiclass" else scores
    may_be_untrained = centred.std(0).mean() < 1 and skill < _BEYOND_LUCK
    typed, named = rows.spelling.typed or task.labels, rows.spelling.named
    moved = np.flatnonzero(order != np.arange(len(order))).tolist()
    pairs = ", ".join(f"{typed[i]!r} fits the output {task.labels[order[i]]!r}" for i in moved[:3])
    finding = (
        f"The labels of {split.name} seem to be in another order than the model's outputs: {figures}, "
        f"where the label {pairs}{', and so on' if len(moved) > 3 else ''}."
    )
    if doubted or may_be_untrained or (may_have_shifted and named):
        return [finding]
    if split.name != "val":
        how = (
            "Correct them"
            if named
            else f"Write them by name, as {listed(task.labels, 3)}, or number them as in val"
        )
        raise InputError(f"{finding} {how}.")
    raise InputError(f"{finding} If so, pass {_flags(task, rows, order)}. Otherwise correct the labels.")


def _flags(task: Task, rows: Rows, order: np.ndarray) -> str:
    """What makes each label mean the output that it fits."""
    typed, columns = list(rows.spelling.typed or task.labels), rows.columns.scores
    named_columns = len(columns) > 1 and not all(as_number(label) is not None for label in task.labels)
    if named_columns and not rows.spelling.named and rows.spelling.first == 0:
        return f"--labels {_argument([task.labels[i] for i in order])}"
    assert rows.targets is not None
    if typed[0] == "0" and task.kind == "multiclass" and rows.targets.min() > 0 and order[1] == 0:
        typed[0] = str(len(typed))  # They count from 1, and val lacks the last.
    labels = f"--labels {_argument([typed[i] for i in order.argsort()])}"
    return f"--score-columns {_argument(list(columns))} {labels}" if named_columns else labels


def _argument(names: list[str]) -> str:
    return shlex.quote(",".join(names))


def _by_accuracy(scores: np.ndarray, targets: np.ndarray) -> Order | None:
    """The output that each label fits, if accuracy on the labels that move goes from low to high.

    The new outputs must also rank those labels' rows well, which a model with a mere bias to one class does not.
    """
    scores = log_softmax(np.pad(scores, ((0, 0), (1, 0))) if scores.shape[1] == 1 else scores, 1)
    labels, answers, count = targets.reshape(-1).astype(np.int64), scores.argmax(1), scores.shape[1]
    if (labels == answers).all():
        return None
    confusion = coo_array((np.ones(len(labels)), (labels, answers)), shape=(count, count)).toarray()
    best = linear_sum_assignment(confusion + np.eye(count) / 2, maximize=True)[1]

    def is_misread(classes: np.ndarray, *, among_all: bool) -> bool:
        rows, old, new = (
            int(c.sum())
            for c in (confusion[classes], confusion[classes, classes], confusion[classes, best[classes]])
        )
        if not rows or new < 2 * old or new / rows < _HIGH + (1 - _HIGH) / count:
            return False
        if among_all:  # against answers that ignore the label
            chance = confusion[classes].sum(1) @ confusion[:, best[classes]].sum(0) / rows / len(labels)
            log_p = stats.binom.logsf(new - 1, rows, chance)
        else:  # against two classes that the model cannot tell apart
            log_p = stats.binom.logsf(new - 1, new + old, 0.5)
        if log_p + _log_orders(count, len(classes)) > _LOG_LEVEL:
            return False
        member = labels[:, None] == classes
        ranking = _areas(member, scores[:, best[classes]]).diagonal()
        return bool(np.average(ranking, weights=member.sum(0)) > 0.7)

    moved = np.flatnonzero(best != np.arange(count))
    if 2 * confusion.trace() > confusion[np.arange(count), best].sum() or not is_misread(
        moved, among_all=True
    ):
        best = _only(best, [cycle for cycle in _cycles(best) if is_misread(cycle, among_all=False)])
    old, new = confusion.trace() / len(labels), confusion[np.arange(count), best].sum() / len(labels)
    figures = f"accuracy is {old:.1%} as they are read, and {new:.1%} in the best order"
    return (best, figures, (new * count - 1) / (count - 1)) if new > old else None


def _by_ranking(scores: np.ndarray, member: np.ndarray) -> Order | None:
    """The same for independent labels: each goes from a poor AUROC to a high one."""
    areas, count = _areas(member, scores), scores.shape[1]
    weights = (member.sum(0) * (~member).sum(0)) / len(
        member
    )  # 1 / (12 · the variance of an AUROC by chance)
    best = linear_sum_assignment(weights[:, None] * areas + np.eye(count) / 100, maximize=True)[1]
    old, new = areas.diagonal(), areas[np.arange(count), best]

    def is_misread(labels: np.ndarray) -> bool:
        total = weights[labels].sum()
        before, after = (weights[labels] @ area[labels] / max(total, 1e-9) for area in (old, new))
        log_p = stats.norm.logsf((after - before) * math.sqrt(6 * total))
        far = after > 0.75 and after - 0.5 > 2 * (before - 0.5)
        return bool(far and log_p + _log_orders(count, len(labels)) < _LOG_LEVEL)

    if not (cycles := list(filter(is_misread, _cycles(best)))):
        return None
    moved = np.flatnonzero(best != np.arange(count))
    best = best if is_misread(moved) and 2 * sum(map(len, cycles)) > count else _only(best, cycles)
    new = areas[np.arange(count), best]
    figures = f"the mean AUROC is {old.mean():.2f} as they are read, and {new.mean():.2f} in the best order"
    # The accuracy that such an AUROC means for normal scores, so that skill has one scale.
    return best, figures, 2 * stats.norm.cdf(stats.norm.ppf(new.mean()) / math.sqrt(2)) - 1


def _areas(member: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The AUROC of each column of scores for each label, or ½ for a label that never varies."""
    ranks = stats.rankdata(scores, axis=0) - (len(scores) + 1) / 2
    pairs = member.sum(0) * (~member).sum(0)
    return 0.5 + member.T @ ranks / np.maximum(pairs, 1)[:, None]


def _log_orders(count: int, moved: int) -> float:
    """The log of how many orders could have been picked."""
    return math.lgamma(count + 1) - math.lgamma(count - moved + 1)


def _cycles(order: np.ndarray) -> list[np.ndarray]:
    graph = coo_array((np.ones(len(order)), (np.arange(len(order)), order)))
    cycle = connected_components(graph, directed=False)[1]
    return [np.flatnonzero(cycle == index) for index in np.flatnonzero(np.bincount(cycle) > 1)]


def _only(order: np.ndarray, cycles: list[np.ndarray]) -> np.ndarray:
    kept = np.arange(len(order))
    for cycle in cycles:
        kept[cycle] = order[cycle]
    return kept


def check_not_soft_labels(task: Task, split: Split, logits: Tensor) -> None:
    """Raise if what was taken for a regression is a classifier's logit, with soft labels."""
    targets, outputs = split.rows.targets, logits.double().numpy()
    if task.kind != "regression" or targets is None or targets.min() < 0 or targets.max() > 1:
        return
    direct, linked = (np.square(values - targets).mean() for values in (outputs, expit(outputs)))
    if (np.abs(outputs - 0.5) > 1).mean() > 0.1 and linked < direct / 2:
        raise InputError(
            f"The labels of {split.name} lie between 0 and 1 and the outputs do not, so these seem to be a "
            "classifier's logits with soft labels. Give the class of each row, as 0 or 1. "
            "If it is a regression, pass --task regression."
        )
