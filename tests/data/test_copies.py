"""Copies of a row of scores count once, and rows that only share a score all count."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

from calibrant.core.task import Task
from calibrant.data import array_rows, group_ids
from calibrant.decisions.certify import certify
from tests.data.reading import drawn, rows_of


def scored(count, classes, shape, seed=0):
    logits, labels = drawn(count, classes, seed)
    probs, rng = softmax(logits, 1), np.random.default_rng(seed)
    if shape == "leaves":
        probs = probs[rng.integers(40, size=count)]
        labels = rng.multinomial(1, probs).argmax(1)
    probs = {
        "forest": lambda: rng.multinomial(10, probs) / 10,
        "rounded": lambda: probs.round(2),
        "saturated": lambda: softmax(8 * logits, 1).astype(np.float32).round(7),
        "biased": lambda: softmax(logits + 4 * np.eye(classes)[0], 1).round(2),
    }.get(shape, lambda: probs)()
    return pd.DataFrame(probs).add_prefix("p_").assign(label=labels)


def repeated(table, equally):
    times = 20 if equally else np.random.default_rng(0).geometric(1 / 20, len(table))
    return table.loc[table.index.repeat(times)].sample(frac=1, random_state=0)


def distinct(table):
    classes = sum(name.startswith("p_") for name in table)
    task = Task("binary" if classes == 2 else "multiclass", tuple(map(str, range(classes))))
    return len(set(rows_of(table, task, scores="probs").scored.ids))


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("shape", ["exact", "forest", "rounded", "saturated", "leaves", "biased"])
@pytest.mark.parametrize("count", [300, 3000])
def test_rows_that_only_share_a_score_all_count(classes, shape, count):
    assert distinct(scored(count, classes, shape).assign(country="NZ", id=range(count))) >= 0.98 * count


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("equally", [True, False])
def test_copies_count_once(classes, equally):
    table = repeated(scored(200, classes, "exact"), equally)
    assert 195 <= distinct(table.assign(id=range(len(table)))) <= 210


@pytest.mark.parametrize(
    ("classes", "shape"), [(2, "rounded"), (4, "rounded"), (4, "forest"), (2, "saturated")]
)
@pytest.mark.parametrize("equally", [True, False])
def test_copies_among_true_ties_count_about_once(classes, shape, equally):
    assert 120 <= distinct(repeated(scored(300, classes, shape), equally)) <= 360


@pytest.mark.parametrize(
    "column",
    [
        {"item_id": range(300)},
        {"text": [f"text {i}" for i in range(300)]},
        {"height": np.linspace(1, 2, 300)},
    ],
    ids=lambda column: next(iter(column)),
)
def test_another_column_tells_the_copies_of_a_forest(column):
    assert 280 <= distinct(repeated(scored(300, 2, "forest").assign(**column), False)) <= 320


def test_copies_count_once_even_if_none_is_a_mistake():
    table = scored(60, 2, "exact").assign(label=lambda rows: (rows["p_1"] > 0.5) * 1)
    assert distinct(repeated(table, False)) <= 70
    assert distinct(scored(900, 2, "rounded").assign(label=lambda rows: (rows["p_1"] > 0.5) * 1)) >= 890


@pytest.mark.parametrize("shape", ["exact", "forest"])
def test_a_promise_on_copies_is_missed_at_most_one_time_in_ten(shape):
    task, draws = Task("binary", ("0", "1")), 40

    def judged(table):
        probs = table[["p_0", "p_1"]].to_numpy()
        return torch.tensor(probs.max(1)), torch.tensor(probs.argmax(1) == table["label"].to_numpy())

    confidence, right = judged(scored(50_000, 2, shape, draws))
    thresholds = []
    for seed in range(draws):
        table = repeated(scored(200, 2, shape, seed), False)
        ids = array_rows(table[["p_0", "p_1"]].to_numpy(), table["label"], task, "probs", "val").scored.ids
        groups = torch.tensor(group_ids(ids, None))
        held = groups % 2 == 0
        val, holdout = judged(table[~held.numpy()]), judged(table[held.numpy()])
        thresholds.append(certify(*val, *holdout, 0.9, 0.9, groups=groups[held]).threshold)
    accuracies = [right[confidence >= at].double().mean() for at in thresholds if at is not None]
    assert len(accuracies) >= 4 and sum(accuracy < 0.9 for accuracy in accuracies) <= 7


def test_one_row_that_is_very_common_counts_once():
    table = scored(300, 3, "exact")
    assert distinct(pd.concat([table, *[table[5:6]] * 200])) == 300
