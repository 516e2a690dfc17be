"""`audit errors`, from a file to a report."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression

import calibrant
from calibrant.cli import main
from calibrant.commands.audit_errors.estimation.features import column_features
from tests.tiny_models import tiny_classifier, tiny_language_model

CLASSES = ["cat", "dog", "fox"]
NASTY = "<script>\x1b[31m"


def scored(count, seed):
    """Calibrated logits, except that a third of the rows from the NASTY channel are wrong."""
    rng = np.random.default_rng(seed)
    logits = 4 * rng.normal(size=(count, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    channel = rng.choice(["web", "app", NASTY], count, p=[0.5, 0.3, 0.2])
    labels = np.where((channel == NASTY) & (rng.random(count) < 1 / 3), logits.argmin(1), labels)
    rows = pd.DataFrame(logits, columns=CLASSES).assign(label=np.array(CLASSES)[labels], channel=channel)
    chance = np.where(softmax(logits, 1).max(1) < 0.8, 0.9, 0.25)
    return rows.assign(age=rng.integers(18, 80, count)), chance, rng.random(count) < chance


@pytest.fixture(scope="module")
def predictor():
    return calibrant.fit(None, "map", scores="logits", val=scored(60, 0)[0][[*CLASSES, "label"]])


@pytest.fixture(scope="module")
def production():
    rows, chance, kept = scored(1500, 1)
    return rows, rows.assign(label=rows.label.where(kept)), chance


def test_the_command_corrects_the_accuracy_and_finds_the_bad_channel(predictor, production, tmp_path, capsys):
    whole, partial, _ = production
    predictor.save(tmp_path / "saved")
    partial.assign(checker=np.where(partial.label.isna(), "", "desk 1")).to_csv(tmp_path / "log.csv")
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "audit",
                "errors",
                *(str(tmp_path / name) for name in ("saved", "log.csv")),
                "--out",
                str(tmp_path / "out"),
            ]
        )
    results = json.loads((tmp_path / "out/results.json").read_text())
    probs, truth = softmax(whole[CLASSES].to_numpy(), 1), pd.get_dummies(whole.label).to_numpy()
    scores = {"accuracy": probs.argmax(1) == truth.argmax(1), "brier": ((probs - truth) ** 2).sum(1)}
    for metric, values in scores.items():
        found, naive = results["estimates"][metric], results["naive"][metric]
        assert (
            found["low"] < values.mean() < found["high"] and not naive["low"] < values.mean() < naive["high"]
        )
        assert naive["value"] == pytest.approx(values[partial.label.notna()].mean())
    assert [feature["name"] for feature in results["features"] if feature["q_value"] < 0.01] == [NASTY]
    assert sum(found["rows"] for found in results["reliability"]) == 1500
    assert results["metadata"] == ["channel", "age"] and "'checker' was left out" in results["warnings"][0]
    printed, page = capsys.readouterr().out, (tmp_path / "out/report.html").read_text()
    assert "missing at random" in printed and "\x1b[31m" not in printed and "<script>" not in page


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "logistic", "propensity_column": "chance"},
        {"propensity_model": "quadratic", "outcome_model": "single-index"},
        {
            "propensity_model": LogisticRegression(max_iter=500),
            "outcome_model": LogisticRegression(max_iter=500),
        },
    ],
)
def test_other_models_and_known_propensities_agree(predictor, production, options):
    whole, partial, chance = production
    result = calibrant.audit_errors(predictor, partial.assign(chance=chance), features="channel", **options)
    found, weights = result.results["estimates"]["accuracy"], 1 / chance[partial.label.notna()]
    assert found["low"] < np.mean(whole[CLASSES].idxmax(axis=1) == whole.label) < found["high"]
    assert result.table.query("significant").name.tolist() == [NASTY] and NASTY[1:7] not in result.verdict
    kish, tolerance = weights.sum() ** 2 / (weights**2).sum(), 1e-9 if "propensity_column" in options else 0.2
    assert result.results["overlap"]["effective_rows"] == pytest.approx(kish, rel=tolerance)


def test_a_planted_word_is_found_and_words_that_were_always_right_are_not(tmp_path):
    rng, words = np.random.default_rng(0), [f"w{i}" for i in range(150)]
    texts = [" ".join(rng.choice(words, 4)) + " oops" * (row % 10 == 0) for row in range(600)]
    model = tiny_classifier(tmp_path / "model", labels=("no", "yes"))
    predictor = calibrant.fit(model, "map", val=(texts[:40], ["no", "yes"] * 20), detector="none")
    rows = predictor.predict(texts)
    wrong = rng.random(600) < np.where(rows.text.str.contains("oops"), 0.7, 0.05)
    labels = rows.prediction.mask(wrong, rows.prediction.map({"no": "yes", "yes": "no"}))
    result = calibrant.audit_errors(predictor, rows.assign(label=labels.where(rng.random(600) < 0.6)))
    found = result.table.query("significant")
    assert found.name.tolist() == ["oops"] and "oops" in found.example[0] and len(result.table) > 100
    assert result.results["metadata"] == [] and "Accuracy over all" in result._repr_html_()


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        ("confidence < 0.9", "confidence is above 0."),
        ("confidence > 0.9", "confidence is at most 0."),
        ("answer != 'dog'", "'prediction' is "),
        ("channel != 'app'", "'channel' is 'app'"),
        ("age < 40", "'age' is high"),
        ("label == 'cat'", "No row is labelled 'dog', 'fox'"),
        ("label != 'cat'", "No row is labelled 'cat'"),
        ("label != answer", "Every labelled row is a mistake"),
    ],
)
def test_rows_that_are_never_checked_leave_only_bounds(predictor, production, rule, advice, tmp_path):
    whole = production[0][:500]
    logits = whole[CLASSES]
    rows = whole.assign(answer=logits.idxmax(axis=1), confidence=softmax(logits.to_numpy(), 1).max(1))
    kept, out = rows.eval(rule), tmp_path if rule == "confidence < 0.9" else None
    result = calibrant.audit_errors(predictor, whole.assign(label=whole.label.where(kept)), out=out)
    found, right = result.results["estimates"]["accuracy"], rows.answer == rows.label
    assert found["value"] is None and advice in result.verdict
    assert found["low"] < (right & kept).mean() + 0.01 and found["high"] > (right | ~kept).mean() - 0.01
    assert found["high"] - found["low"] < (~kept).mean() + 0.12
    assert not kept[np.array(result.results["overlap"]["to_label"]) - 1].any()
    assert out is None or "bounds only" in (out / "report.html").read_text()


def test_labelling_the_rows_that_it_lists_gives_an_estimate(predictor):
    whole = scored(6000, 2)[0]
    kept = softmax(whole[CLASSES].to_numpy(), 1).max(1) < 0.7
    first = calibrant.audit_errors(predictor, whole.assign(label=whole.label.where(kept))).results
    kept[np.array(first["overlap"]["to_label"]) - 1] = True
    second = calibrant.audit_errors(predictor, whole.assign(label=whole.label.where(kept))).results
    found, truth = second["estimates"]["accuracy"], np.mean(whole[CLASSES].idxmax(axis=1) == whole.label)
    assert found["value"] and found["high"] - 0.22 < found["low"] < truth < found["high"]


def test_copies_of_a_labelled_row_add_no_certainty(predictor, production):
    once = production[1][:200]
    copied = once.loc[once.index.repeat(np.random.default_rng(0).integers(3, 8, 200))]
    found = (calibrant.audit_errors(predictor, rows).results["naive"]["accuracy"] for rows in (once, copied))
    first, second = (estimate["high"] - estimate["low"] for estimate in found)
    assert second == pytest.approx(first, rel=0.25)


def test_a_few_random_labels_among_many_rows_are_worth_their_number(predictor):
    whole = scored(20_000, 3)[0]
    results = calibrant.audit_errors(predictor, whole.assign(label=whole.label[:40])).results
    found, naive = results["estimates"]["accuracy"], results["naive"]["accuracy"]
    assert results["overlap"]["least_propensity"] <= 40 / 20_000
    assert found["high"] - found["low"] == pytest.approx(naive["high"] - naive["low"], rel=0.3)


@pytest.mark.parametrize("task", ["binary", "multilabel"])
def test_with_every_label_both_estimates_are_what_evaluate_gives(task):
    rng = np.random.default_rng(0)
    options = {} if task == "binary" else {"thresholds": "none"}
    logits = 2 * rng.normal(size=(80, 1 if task == "binary" else 2))
    data = logits, 1.0 * (rng.random(logits.shape) < expit(logits))
    predictor = calibrant.fit(None, "map", scores="logits", val=data, task=task, **options)
    results = calibrant.audit_errors(predictor, data).results
    expected = calibrant.evaluate(predictor, data).results["methods"]["map"]["metrics"]["test"]
    for key in ("estimates", "naive"):
        for metric in ("accuracy", "brier"):
            assert results[key][metric]["value"] == pytest.approx(expected[metric]["value"])


def test_tensors_mark_a_missing_label_with_nan(tmp_path):
    x, model = torch.randn(90, 3, generator=torch.Generator().manual_seed(0)), torch.nn.Identity()
    predictor = calibrant.fit(torch.nn.Sequential(model), "map", val=(x, x.argmax(1)), detector="none")
    labels = x.argmax(1).float().masked_fill(torch.arange(90) % 3 == 0, torch.nan)
    results = calibrant.audit_errors(predictor, (x, labels), out=tmp_path / "out").results
    found = results["estimates"]["accuracy"]
    assert results["labelled"] == 60 and found["value"] == 1 and 0.9 < found["low"] < 0.95


def test_dates_are_numbers_and_blanks_get_a_flag():
    days = [f"2024-03-{day:02}" for day in range(1, 21)]
    found = column_features("day", days + [""] * 6, np.ones(26, bool))
    assert [feature.kind for feature in found.names] == ["number", "value"]
    np.testing.assert_allclose(found.matrix.toarray()[:20, 0], (np.arange(20) - 9.5) / np.arange(20).std())


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"label": lambda rows: rows.label.where(rows.index < 9)}, {}, "Label at least 20"),
        ({"label": lambda rows: rows.label.mask(rows.index == 700, "cow")}, {}, r"row 701.*'cow'"),
        ({"label": lambda rows: rows.label.fillna("NA")}, {}, "holds 'NA'.*Leave the cell blank"),
        ({"chance": 0.0}, {"propensity_column": "chance"}, "row 1: column 'chance' holds 0"),
        ({"site": "one"}, {"group_column": "site"}, "only 1 distinct"),
        ({}, {"features": ["agee"]}, "no column 'agee'"),
        ({}, {"false_discovery_rate": 5}, "false_discovery_rate is 5"),
    ],
)
def test_bad_input_is_named(predictor, production, change, options, message):
    with pytest.raises(calibrant.InputError, match=message):
        calibrant.audit_errors(predictor, production[1].assign(**change), **options)


def test_multiple_choice_rows_may_lack_their_answers(tmp_path):
    options = [["red", "blue", "green"][: 2 + row % 2] for row in range(60)]
    rows = pd.DataFrame(
        {"question": [f"q{row}?" for row in range(60)], "options": options, "answer": ["A", "B"] * 30}
    )
    predictor = calibrant.fit(tiny_language_model(tmp_path, "gpt2"), "map", val=rows, detector="none")
    results = calibrant.audit_errors(
        predictor, rows.assign(answer=rows.answer.where(rows.index % 3 > 0))
    ).results
    right = predictor.predict(rows).eval("prediction == answer")[rows.index % 3 > 0]
    assert results["naive"]["accuracy"]["value"] == pytest.approx(right.mean()) and not results["metadata"]
