"""Each metric's value against scikit-learn, a closed form or a plain loop."""

import json
import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import integrate, stats
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from calibrant.core.errors import InputError
from calibrant.core.prediction import Prediction
from calibrant.metrics import Scorer, confidence, correct, predicted, reliability
from tests.metrics.samples import sample, stating, task_of, values


def scored(task, prediction, targets, thresholds=None):
    return values(Scorer(task, targets, resamples=20).score(prediction, tuned=thresholds))


def looped_ece(stated, happened, bins=None):
    bins = np.minimum(np.floor(stated * 15), 14) if bins is None else bins
    return sum(
        (bins == b).mean() * abs(stated[bins == b].mean() - happened[bins == b].mean())
        for b in np.unique(bins)
    )


def test_multiclass_metrics_match_scikit_learn():
    task, prediction, targets = sample("multiclass", rows=600, labels=40, sharpness=2)
    p, y = prediction.mean.numpy(), targets.numpy()
    top, right = p.max(1), p.argmax(1) == y
    got = scored(task, prediction, targets)
    del got["aurc"]
    assert got == approx(
        {
            "accuracy": sk.accuracy_score(y, p.argmax(1)),
            "micro_f1": sk.f1_score(y, p.argmax(1), average="micro"),
            "macro_f1": sk.f1_score(y, p.argmax(1), average="macro"),
            "nll": sk.log_loss(y, p, labels=range(40)),
            "brier": sum(sk.brier_score_loss(y == k, p[:, k]) for k in range(40)),
            "ece": looped_ece(top, right),
            "ece_equal_mass": looped_ece(top, right, top.argsort().argsort() // 40),
            "ece_per_class": np.mean([looped_ece(p[:, k], y == k) for k in range(40)]),
            "error_auroc": sk.roc_auc_score(right, top),
        }
    )


@pytest.mark.parametrize("kind", ["binary", "multilabel"])
def test_bernoulli_metrics_match_scikit_learn(kind):
    task, prediction, targets = sample(kind, sharpness=0.5)
    p, y = prediction.mean.numpy(), targets.numpy()
    thresholds = torch.linspace(0.3, 0.7, task.width)
    expected = {
        "nll": sk.log_loss(y.ravel(), p.ravel()),
        "brier": sk.brier_score_loss(y.ravel(), p.ravel()),
        "ece": looped_ece(p.ravel(), y.ravel()),
        "ece_equal_mass": looped_ece(p.ravel(), y.ravel(), p.ravel().argsort().argsort() // (p.size // 15)),
        "ece_per_class": np.mean([looped_ece(p[:, k], y[:, k]) for k in range(task.width)]),
        "error_auroc": sk.roc_auc_score(((p >= 0.5) == y).all(1), np.maximum(p, 1 - p).prod(1)),
    }
    for suffix, answers in {"": p >= 0.5, "_tuned": p >= thresholds.numpy()}.items():
        expected[f"accuracy{suffix}"] = sk.accuracy_score(y, answers)
        for mean in ("micro", "macro"):
            expected[f"{mean}_f1{suffix}"] = sk.f1_score(y, answers, average=mean)
    got = scored(task, prediction, targets, thresholds)
    del got["aurc"]
    assert got == approx(expected)


def test_regression_metrics_match_scipy():
    task, prediction, targets = sample("regression", rows=20, labels=2, sharpness=2)
    mean, scale, y = prediction.mean.numpy(), prediction.variance.sqrt().numpy(), targets.numpy()
    got = scored(task, prediction, targets)
    below, above = np.linspace(y - 30, y, 20001), np.linspace(y, y + 30, 20001)
    normal = stats.norm(mean, scale)
    crps = integrate.simpson(normal.cdf(below) ** 2 + normal.sf(above) ** 2, dx=30 / 20000, axis=0)
    assert got["crps"] == approx(crps.mean())
    assert got["nll"] == approx(-normal.logpdf(y).mean())
    assert got["rmse"] == approx(math.sqrt(sk.mean_squared_error(y, mean)))
    for percent in (50, 90, 95):
        low, high = normal.interval(percent / 100)
        assert got[f"coverage_{percent}"] == approx(((low <= y) & (y <= high)).mean())
    risk = np.square(mean - y).mean(1)[np.square(scale).sum(1).argsort()].cumsum() / np.arange(1, 21)
    assert got["aurc"] == approx(np.trapezoid([risk[0], *risk], dx=1 / 20))


def test_probabilities_of_zero_and_one_fall_in_real_bins():
    task, targets = task_of("binary"), torch.tensor([[1.0], [0.0]])
    assert scored(task, stating([[0.95], [1.0]]), targets)["ece"] == approx(0.475)
    perfect = scored(task, stating(targets), targets)
    assert [perfect[key] for key in ("ece", "ece_equal_mass", "ece_per_class", "nll", "brier")] == [0] * 5
    assert perfect["error_auroc"] is None


def test_tied_probabilities_share_an_equal_mass_bin():
    targets = torch.tensor([[0.0]] * 30 + [[1.0]] * 30)
    assert scored(task_of("binary"), stating([[0.5]] * 60), targets)["ece_equal_mass"] == 0


@pytest.mark.parametrize("kind", ["multiclass", "multilabel", "regression"])
def test_bfloat16_rows_score_as_their_float32_copy(kind):
    task, prediction, targets = sample(kind, rows=5000)
    parts = {name: part.bfloat16() for name, part in vars(prediction).items() if part is not None}
    copy = Prediction(**{name: part.float() for name, part in parts.items()})
    assert scored(task, Prediction(**parts), targets) == scored(task, copy, targets)
    assert reliability(task, Prediction(**parts), targets) == reliability(task, copy, targets)


@pytest.mark.parametrize("labels", [[0, 2, 2, 0], [2, 2, 2, 2]])
def test_absent_classes_keep_their_columns(labels):
    probs = np.array([[0.7, 0.2, 0.1], [0.1, 0.2, 0.7], [0.5, 0.1, 0.4], [0.6, 0.3, 0.1]])
    got = scored(task_of("multiclass", 3), stating(probs), torch.tensor(labels))
    assert got["nll"] == approx(sk.log_loss(labels, probs, labels=range(3)))
    assert got["macro_f1"] == approx(sk.f1_score(labels, probs.argmax(1), average="macro"))


def test_a_label_that_never_occurs_is_left_out_of_macro_f1():
    got = scored(
        task_of("multilabel", 2), stating([[0.9, 0.1], [0.2, 0.1]]), torch.tensor([[1.0, 0], [0, 0]])
    )
    assert got["macro_f1"] == 1


def test_base_rate_nll_is_the_entropy_of_the_labels():
    assert Scorer(task_of("multiclass", 3), torch.tensor([0, 2, 2, 2])).base_rate_nll == approx(0.562335)
    assert Scorer(task_of("multilabel"), torch.eye(4)).base_rate_nll == approx(0.562335)
    assert Scorer(task_of("binary"), torch.ones(3, 1)).base_rate_nll == approx(0)
    spread = Scorer(task_of("regression", 1), torch.tensor([[1.0], [7.0]]))
    assert spread.base_rate_nll == approx(stats.norm(4, 3).entropy())


def test_confidence_is_that_of_the_answer_given():
    task, prediction, thresholds = task_of("multilabel", 2), stating([[0.9, 0.3]]), torch.tensor([0.5, 0.25])
    assert predicted(task, prediction).tolist() == [[1, 0]]
    assert confidence(task, prediction).item() == approx(0.9 * 0.7)
    assert confidence(task, prediction, thresholds).item() == approx(0.9 * 0.3)
    assert not correct(task, prediction, torch.ones(1, 2)).item()
    assert correct(task, prediction, torch.ones(1, 2), thresholds).item()


def test_reliability_matches_scikit_learn():
    task, prediction, targets = sample("binary", rows=40)
    observed, stated = calibration_curve(targets[:, 0], prediction.mean[:, 0], n_bins=15)
    curve = reliability(task, prediction, targets)
    assert (curve["predicted"], curve["observed"]) == (approx(stated), approx(observed))
    assert sum(curve["count"]) == 40


def test_honest_intervals_cover_at_their_nominal_rate():
    curve = reliability(*sample("regression", rows=5000))
    assert curve["observed"] == approx(curve["predicted"], abs=4 * math.sqrt(0.25 / 20000))
    assert all(a < b for a, b in pairwise(curve["observed"]))


def test_what_cannot_be_scored_is_refused():
    task = task_of("binary")
    with pytest.raises(InputError, match="no labelled rows"):
        Scorer(task, torch.zeros(0, 1))
    with pytest.raises(ValueError, match="not finite"):
        Scorer(task, torch.zeros(1, 1)).score(stating([[math.nan]]))
    with pytest.raises(ValueError, match=r"\(2, 1\), but got \(1, 1\)"):
        Scorer(task, torch.zeros(2, 1)).score(stating([[0.5]]))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(
    st.sampled_from(["binary", "multiclass", "multilabel"]),
    st.lists(
        st.tuples(st.floats(0, 1) | st.sampled_from([0.0, 0.5, 1.0]), st.booleans()), min_size=1, max_size=30
    ),
)
def test_any_predictions_give_strict_json_and_intervals_around_the_value(kind, rows):
    probs = torch.tensor([[p, 1 - p] for p, _ in rows], dtype=torch.float64)
    labels = torch.tensor([int(label) for _, label in rows])
    task = task_of(kind, 2)
    targets = labels if kind == "multiclass" else labels[:, None].expand(-1, task.width).float()
    scorer = Scorer(task, targets, resamples=30)
    scores = scorer.score(stating(probs[:, : task.width]))
    json.dumps([scores.estimates, scores.minus(scores), scorer.base_rate_nll], allow_nan=False)
    for key, estimate in scores.estimates.items():
        if estimate["low"] is not None:
            top = {"nll": 35, "brier": 2}.get(key, 1) + 1e-12
            assert 0 <= estimate["low"] <= estimate["value"] <= estimate["high"] <= top
