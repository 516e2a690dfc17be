import math

import numpy as np
import torch
from pytest import approx
from sklearn import metrics as sk

from calibrant.metrics import Scorer, aurc, confidence, correct, detection, risk_coverage
from tests.metrics.samples import sample


def test_aurc_of_a_perfect_ranking_has_a_closed_form():
    errors = torch.arange(10000) >= 8000
    assert aurc(-torch.arange(10000), errors) == approx(0.2 + 0.8 * math.log(0.8), abs=1e-7)


def test_tied_rows_move_together():
    assert aurc(torch.ones(4), torch.tensor([1, 0, 0, 0])) == 0.25
    scores, errors = torch.tensor([0.9, 0.9, 0.5, 0.5]), torch.tensor([0, 1, 1, 1])
    assert risk_coverage(scores, errors) == {"coverage": [0.5, 1.0], "risk": [0.5, 0.75]}
    assert aurc(scores, errors) == 0.5 * 0.5 + 0.5 * (0.5 + 0.75) / 2


def test_the_scorer_and_the_curve_agree_with_aurc():
    task, prediction, targets = sample("multiclass", rows=1000)
    scores, errors = confidence(task, prediction), ~correct(task, prediction, targets)
    assert Scorer(task, targets).score(prediction).estimates["aurc"]["value"] == approx(aurc(scores, errors))
    curve = risk_coverage(scores, errors, points=10)
    assert curve["coverage"] == approx(np.arange(1, 11) / 10)
    assert curve["risk"][2] == approx(errors[scores.topk(300).indices].double().mean().item())


def test_detection_takes_unfamiliar_rows_as_positive():
    inside, outside = np.arange(100.0), np.arange(80.0, 120.0)
    is_out, scores = [0] * 100 + [1] * 40, np.concatenate([inside, outside])
    expected = {
        "auroc": sk.roc_auc_score(is_out, scores),
        "aupr": sk.average_precision_score(is_out, scores),
        "fpr95": 0.18,  # 38 of 40 are at least 82
    }
    assert detection(inside, outside) == approx(expected)
    assert detection(torch.zeros(3), torch.tensor([math.inf])) == {"auroc": 1, "aupr": 1, "fpr95": 0}
