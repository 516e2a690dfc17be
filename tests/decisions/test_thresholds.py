import pytest
import torch
from sklearn.metrics import precision_recall_curve

from calibrant.core.prediction import Prediction
from calibrant.decisions.thresholds.rule import fit_thresholds
from tests.decisions.worlds import TASKS, sample, scored, seeded

TASK = TASKS["multilabel"]


@pytest.mark.parametrize("decimals", [1, 12])
def test_f1_thresholds_reach_the_top_of_scikit_learns_curve(decimals):
    rows, prediction = scored(TASK, sample(TASK, 300, 0, sharpness=1.5))
    probs = prediction.mean.round(decimals=decimals)
    chosen = probs >= fit_thresholds(TASK, Prediction(probs, prediction.total), rows.y, "f1")
    reached = 2 * (chosen * rows.y).sum(0) / (chosen.sum(0) + rows.y.sum(0))
    for label in range(TASK.width):
        precision, recall, _ = precision_recall_curve(rows.y[:, label], probs[:, label])
        assert reached[label] == pytest.approx((2 * precision * recall / (precision + recall + 1e-30)).max())


def test_frequency_thresholds_predict_a_label_as_often_as_it_occurs_and_fall_with_it():
    probs = (torch.randn(4000, 4, generator=seeded(0)).double() - torch.arange(4) * 1.5).sigmoid()
    targets = torch.bernoulli(probs, generator=seeded(1))
    thresholds = fit_thresholds(TASK, Prediction(probs, probs[:, 0]), targets, "frequency")
    assert torch.equal((probs >= thresholds).sum(0), targets.sum(0).long())
    assert (thresholds.diff() < 0).all()


@pytest.mark.parametrize("rule", ["f1", "frequency"])
def test_constant_labels(rule):
    rows, prediction = scored(TASK, sample(TASK, 50, 0))
    rows.y[:, 0], rows.y[:, 1] = 0, 1
    thresholds = fit_thresholds(TASK, prediction, rows.y, rule)
    assert thresholds[0] == 0.5 and 0 < thresholds[1] <= prediction.mean[:, 1].min()


@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression"])
def test_other_tasks_have_none(kind):
    rows, prediction = scored(TASKS[kind], sample(TASKS[kind], 20, 0))
    assert fit_thresholds(TASKS[kind], prediction, rows.y, "f1") is None
