import pandas as pd
import pytest
import torch
import transformers

import calibrant
from tests.tiny_models import tiny_classifier

LABELS = ("red", "green", "blue")
TEXTS = [f"text {number} " + "ab" * (number % 7) for number in range(60)]
VAL = pd.DataFrame({"text": TEXTS, "label": LABELS * 20})


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_with_no_calibration_it_answers_as_the_stock_pipeline_does(family, tmp_path):
    model = tiny_classifier(tmp_path / "model", family=family, labels=LABELS)
    ours = calibrant.pipeline(calibrant.fit(model, "map", val=VAL, detector="none"))
    stock = transformers.pipeline("text-classification", str(model), device="cpu")
    assert isinstance(ours, transformers.TextClassificationPipeline)

    def rounded(answer):
        if isinstance(answer, dict):
            return answer | {"score": pytest.approx(answer["score"], abs=1e-5)}
        return list(map(rounded, answer))

    for inputs in (TEXTS[0], TEXTS[:5], [{"text": "a b", "text_pair": "c"}]):
        for options in ({}, {"top_k": 2}, {"top_k": None, "truncation": True}):
            assert ours(inputs, **options) == rounded(stock(inputs, **options))
    assert list(ours((text for text in TEXTS[:5]), batch_size=2)) == rounded(stock(TEXTS[:5]))


def test_it_gives_the_predictors_probabilities_and_decisions_and_saves_them(tmp_path):
    model = tiny_classifier(tmp_path / "model", labels=LABELS)
    predictor = calibrant.fit(model, "temperature", val=VAL, min_accuracy=0.9)
    calibrant.pipeline(predictor).save_pretrained(tmp_path / "saved")
    classify, expected = calibrant.pipeline(tmp_path / "saved"), predictor.predict(TEXTS)
    found = pd.DataFrame(classify(TEXTS)).rename(columns={"label": "prediction", "score": "confidence"})
    assert {"abstain", "ood"} < set(found)
    pd.testing.assert_frame_equal(found, expected[list(found)], check_dtype=False)
    assert classify([]) == []
    for arguments, options in (([3], {}), (TEXTS[0], {"max_length": 4})):
        with pytest.raises(calibrant.InputError, match=r"takes a text|max_length"):
            classify(arguments, **options)


def test_a_multi_label_result_follows_each_labels_threshold(tmp_path):
    model = tiny_classifier(tmp_path / "model", labels=LABELS, problem_type="multi_label_classification")
    columns = [f"p_{label}" for label in LABELS]
    val = pd.DataFrame({"text": TEXTS} | {label: [0, 1] * 30 for label in LABELS})
    probabilities = calibrant.fit(model, "map", val=val).predict(TEXTS)[columns]
    val[list(LABELS)] = (probabilities > probabilities.median()).astype(int).to_numpy()
    predictor = calibrant.fit(model, "map", val=val, thresholds="f1")
    expected, found = predictor.predict(TEXTS), calibrant.pipeline(predictor)(TEXTS, top_k=None)
    likeliest = expected[columns].idxmax(axis=1).str[2:]
    assert any(own and top not in own for own, top in zip(expected.prediction, likeliest, strict=True))
    for row, results in zip(expected.itertuples(), found, strict=True):
        assert {result["label"] for result in results[: len(row.prediction)]} == set(row.prediction)
        assert (results[0]["prediction"], results[0]["confidence"]) == (row.prediction, row.confidence)


def test_a_predictor_that_reads_no_text_is_refused():
    predictor = calibrant.fit(None, "map", scores="logits", val=(torch.arange(20.0), [0, 1] * 10))
    with pytest.raises(calibrant.InputError, match="text classifier"):
        calibrant.pipeline(predictor)
