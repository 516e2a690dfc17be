"""Inputs that could be misread without a word."""

import numpy as np
import pandas as pd
import pytest
import torch

import calibrant
from tests.engine.conftest import reviews
from tests.engine.test_compare import nll, scores


def binary(rows=300, seed=0):
    logits, labels = scores("bernoulli", rows, seed, width=1)
    return pd.DataFrame({"logit": logits[:, 0], "label": labels[:, 0].long()})


def test_saturated_scores_are_not_taken_for_duplicates():
    rng = np.random.default_rng(0)
    logits = np.where(rng.random(6000) < 0.08, 20, 8 * rng.normal(size=6000))
    labels = rng.random(6000) < np.where(logits == 20, 0.4, 1 / (1 + np.exp(-logits)))
    options = {"min_accuracy": 0.98, "detector": "none", "methods": "temperature"}
    rule = calibrant.compare(scores="logits", val=(logits, labels), **options).results["abstention"]
    assert rule["holdout_rows"] == 2000 and rule["accuracy"] > 0.97


def test_the_same_rounded_scores_cannot_be_both_val_and_holdout():
    rows = binary().round(0)
    with pytest.raises(calibrant.InputError, match="Every holdout row also occurs"):
        calibrant.compare(scores="logits", val=rows, holdout=rows, test=binary(seed=1), min_accuracy=0.8)


def test_no_promise_is_made_that_one_common_input_breaks():
    model = torch.nn.Linear(1, 1)
    model.weight.data.fill_(4), model.bias.data.zero_()
    x = torch.randn(2, 1000, 1, generator=torch.Generator().manual_seed(0))
    labels = (x[..., 0] > 0).long()
    x[:, :300], labels[:, :300] = 1.0, 0
    x[0, :300] = 1.01
    val, test = zip(x, labels, strict=True)
    rule = calibrant.compare(model, val=val, holdout=test, test=test, min_accuracy=0.9, methods="map").results
    assert not rule["abstention"]["certified"] or rule["abstention"]["accuracy"] >= 0.9


def test_a_predictor_reads_the_score_columns_that_it_was_fitted_on():
    rows = binary()
    fitted = calibrant.fit(
        None, "temperature", scores="logits", val=rows.assign(pred_label=rows["logit"].gt(0) * 1)
    )
    assert fitted.labels == ["0", "1"]
    once = fitted.predict(rows.assign(score_credit=700.5))
    pd.testing.assert_series_equal(once["p_1"], fitted.predict(rows)["p_1"])
    np.testing.assert_array_equal(fitted.predict(once)["calibrant_p_1"], once["p_1"])
    with pytest.raises(calibrant.InputError, match="no column 'logit'"):
        fitted.predict(pd.DataFrame({"age": [31.5, 40.5]}))


def test_a_frame_with_its_labels_beside_it_keeps_its_column_names():
    logits, labels = scores()
    frame = pd.DataFrame(logits.numpy(), columns=list("abc"))
    result = calibrant.compare(
        scores="logits", val=(frame, labels), test=(frame[list("cba")], labels), methods="map"
    )
    assert result.results["labels"] == list("abc") and nll(result, "map") == pytest.approx(
        nll(result, "map", "val")
    )


def test_texts_with_their_labels_numpy_integers_and_a_renamed_text_column(files, caplog, tmp_path):
    rows, method = reviews(30, 0), calibrant.MCDropoutFull(draws=np.int64(2))
    fitted = calibrant.fit(
        files / "model", method, val=(rows["text"].tolist(), rows["label"]), seed=np.int64(1)
    )
    fitted.save(tmp_path)
    assert len(calibrant.load(tmp_path).predict(rows.rename(columns={"text": "title"}))) == 30
    assert "so 'title' was read" in caplog.text


def test_rows_that_the_detector_learned_from_have_not_drifted(files):
    fitted = calibrant.fit(files / "model", "temperature", val=files / "val.csv")
    assert not calibrant.evaluate(fitted, files / "val.csv").results["drift"]["drifted"]


def test_a_regressor_that_memorised_train_is_still_rescaled():
    outputs, targets = scores("gaussian", width=1, distort=lambda z: z)
    fitted = calibrant.fit(
        None, "temperature", scores="logits", train=(outputs + 9, outputs + 9), val=(outputs, targets)
    )
    assert fitted.predict(outputs)["std"][0] == pytest.approx(0.5, rel=0.1)


def test_a_split_with_one_label_is_not_compared_with_its_base_rates():
    shift = {"easy": pd.DataFrame({"logit": [8.5, 9.5, 7.5], "label": 1})}
    result = calibrant.compare(scores="logits", val=binary(), shift=shift, methods="temperature")
    assert not any("easy" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val": ([[1.0, 2.0], [1.0]], [0, 1])}, "array of numbers"),
        ({"group_column": "author"}, "only on tables"),
        ({"label_map": {"low": ["0", "1"], "high": ["2"]}}, "there is none"),
        ({"label_map": {"low": ["0", "1"], "high": ["2"]}, "shift": {"x": scores(seed=1)}}, "only on tables"),
        ({"select": "Temperature"}, "Did you mean 'temperature'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(calibrant.InputError, match=message):
        calibrant.compare(**{"scores": "logits", "val": scores()} | options)


def test_texts_with_their_labels_are_predicted_a_text_a_row(files):
    rows = reviews(60, 0)
    fitted = calibrant.fit(files / "model", "map", val=rows, detector="none")
    texts, expected = rows["text"].tolist(), fitted.predict(rows[["text", "label"]])
    pd.testing.assert_frame_equal(fitted.predict((texts, rows["label"].tolist())), expected)
    assert fitted.predict((texts, [0] * 60))["entropy"].equals(expected["entropy"])
    two_rows = fitted.predict((texts[:2], texts[2:4]), text_column="1")
    assert two_rows["1"].tolist() == [texts[0], texts[2]]
