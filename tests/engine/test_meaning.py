"""Scores and labels are read by their meaning, or refused."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax

import calibrant
from calibrant.core.options import Loading, Reading
from calibrant.core.task import Task
from calibrant.data import Columns, array_rows
from calibrant.sources.base import Given
from calibrant.sources.classifier import Classifier
from calibrant.sources.misreading import check_reading
from calibrant.sources.rows import Split, open_rows
from calibrant.sources.scores import Scores
from tests.data.reading import drawn
from tests.engine.conftest import reviews

LOGITS, LABELS = drawn(400, 3)
PROBS, PETS = softmax(LOGITS, 1), np.array(["cat", "dog", "fox"])
ODDS, FLAGS = LOGITS[:, 0], (np.random.default_rng(1).random(400) < expit(LOGITS[:, 0])).astype(int)
NOISE = np.random.default_rng(2).normal(size=400)
LOG = {
    "time": pd.date_range("2024-01-01", periods=400, freq="min").astype(str),
    "age": (40 + 9 * NOISE).round(),
}
LOG |= {"credit_score": 600 + 50 * NOISE, "ratio": expit(NOISE)}


def named(pattern, values, names=PETS):
    return {pattern.format(name): column for name, column in zip(names, values.T, strict=True)}


def read(data, kind, names=None, **columns):
    asked = {"score_columns" if key == "scores" else f"{key}_column": name for key, name in columns.items()}
    val, reading = (
        {"val": pd.DataFrame(data) if isinstance(data, dict) else data},
        Reading(labels=names, **asked),
    )
    given = Given(model=None, data=val, labelled=val, loading=Loading(scores=kind), reading=reading)
    source = Scores.start(given)
    return source.task, source.read(given.opened(Scores)["val"], "val", "required", reading.columns).rows


def fit(val, kind="logits", **options):
    return calibrant.fit(
        None, "map", scores=kind, val=pd.DataFrame(val) if isinstance(val, dict) else val, **options
    )


@pytest.mark.parametrize("labels", [PETS[LABELS], LABELS, LABELS + 1], ids=["names", "from 0", "from 1"])
@pytest.mark.parametrize(
    ("kind", "columns"),
    [
        ("probs", named("{}", PROBS) | {"confidence": PROBS.max(1)}),
        ("logits", named("{}", LOGITS) | {"confidence": PROBS.max(1)}),
        ("logits", {"age": LOG["age"], "price": 20 + NOISE} | named("{}", LOGITS)),
        ("probs", LOG | named("{}", PROBS) | {"pred_prob": PROBS.max(1)}),
        ("probs", named("p_{}", PROBS) | {"p_max": PROBS.max(1), "p_value": expit(NOISE)}),
        ("probs", named("logit_{}", LOGITS) | named("prob_{}", PROBS)),
        ("logits", named("prob_{}", PROBS) | named("logit_{}", LOGITS)),
        ("logits", named("{}_prob", PROBS) | named("{}_logit", LOGITS)),
        ("probs", named("P({})", PROBS) | {"Unnamed: 0": NOISE}),
        ("probs", LOG | named("y_pred_proba_{}", PROBS) | {"y_pred": PROBS.argmax(1)}),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(list(value)[-2:]),
)
def test_the_labels_decide_which_columns_are_classes(kind, columns, labels):
    task, rows = read(columns | {"y_true": labels}, kind)
    assert task == Task("multiclass", tuple(PETS)) and rows.targets.tolist() == LABELS.tolist()
    np.testing.assert_allclose(softmax(rows.scores, 1), PROBS, atol=1e-9)


@pytest.mark.parametrize(("kind", "values"), [("logits", LOGITS), ("probs", PROBS)])
@pytest.mark.parametrize("labels", [PETS[LABELS], LABELS], ids=["names", "indices"])
def test_a_class_that_val_lacks_is_still_a_class(kind, values, labels):
    table = pd.DataFrame(named("{}", values) | {"weight": 1 + expit(NOISE), "label": labels})
    assert read(table[LABELS < 2], kind)[0].labels == tuple(PETS)


@pytest.mark.parametrize("spread", [1, 3])
def test_a_column_that_may_be_a_class_is_settled_by_the_user(spread):
    data = named("{}", LOGITS) | {"x1": spread * NOISE, "label": PETS[LABELS]}
    with pytest.raises(calibrant.InputError, match=r"'x1'.*--score-columns"):
        read(data, "logits")
    assert read(data, "logits", scores=("fox", "cat", "dog"))[0].labels == ("fox", "cat", "dog")
    task, rows = read(data | {"label": LABELS}, "logits", ["a", "b", "c"], scores=("fox", "cat", "dog"))
    assert task.labels == ("a", "b", "c") and (rows.scores == LOGITS[:, [2, 0, 1]]).all()


@pytest.mark.parametrize(
    "pair", [("yes", "no"), ("true", "false"), ("positive", "negative"), ("fraud", "not_fraud")]
)
@pytest.mark.parametrize("labels", [FLAGS, FLAGS == 1, 2 * FLAGS - 1], ids=["flags", "truths", "signs"])
def test_one_means_yes_wherever_its_column_stands(pair, labels):
    task, rows = read({f"p_{pair[0]}": expit(ODDS), f"p_{pair[1]}": expit(-ODDS), "label": labels}, "probs")
    assert task.labels == pair[::-1] and rows.targets[:, 0].tolist() == FLAGS.tolist()
    np.testing.assert_allclose(rows.scores[:, 1] - rows.scores[:, 0], ODDS, atol=1e-9)


def test_a_lone_column_may_be_that_of_the_negative_class():
    data = pd.DataFrame({"p_no": expit(-ODDS), "label": FLAGS})
    np.testing.assert_allclose(fit(data, "probs").predict(data)["p_1"], expit(ODDS))


@pytest.mark.parametrize("name", ["y_pred_proba", "y_score", "probability", "fraud_prob"])
def test_a_production_log(name):
    log = pd.DataFrame(LOG | {name: expit(ODDS), "y_pred": (ODDS > 0) * 1, "y_true": FLAGS})
    fitted = fit(log, "probs")
    np.testing.assert_allclose(
        fitted.predict(log.drop(columns="y_true"))[f"p_{fitted.labels[1]}"], expit(ODDS)
    )
    with pytest.raises(calibrant.InputError, match="probability of whichever class"):
        fit(log.assign(**{name: expit(abs(ODDS))}), "probs")


def test_a_logs_answers_say_which_name_is_the_positive_one():
    said = np.array(["stay", "churn"])
    log = LOG | {
        "category": LABELS % 2,
        "y_score": ODDS,
        "y_pred": said[(ODDS > 0) * 1],
        "y_true": said[FLAGS],
    }
    task, rows = read(log, "logits")
    assert task == Task("binary", ("stay", "churn")) and rows.targets[:, 0].tolist() == FLAGS.tolist()
    assert read(log | {"y_pred": (ODDS > 0) * 1, "y_true": FLAGS}, "logits")[1].columns.label == "y_true"


def test_a_class_may_be_named_like_a_summary_and_a_summary_like_a_score():
    data = named("{}", LOGITS, ["shoe", "top", "hat"]) | {"label": LABELS}
    assert read(data, "logits")[0].labels == ("shoe", "top", "hat")
    with pytest.raises(calibrant.InputError, match="--score-columns"):
        read({"cat": -ODDS, "dog": ODDS, "score": abs(ODDS), "label": FLAGS}, "logits")


@pytest.mark.parametrize("write", [list, str, lambda row: str(row.tolist())], ids=["lists", "numpy", "json"])
def test_logits_as_a_list_in_one_column(write):
    data = pd.DataFrame({"logits": list(map(write, LOGITS)), "embedding": [[0.5, 1]] * 400, "label": LABELS})
    np.testing.assert_allclose(fit(data).predict(data).filter(regex="^p_"), PROBS, atol=1e-7)
    data.at[7, "logits"] = write(LOGITS[7, :2])
    with pytest.raises(calibrant.InputError, match=r"row 8.*a list of 3 numbers"):
        fit(data)


@pytest.mark.parametrize("place", [0, 3])
def test_scores_with_no_header(tmp_path, place):
    np.savetxt(tmp_path / "val.csv", np.insert(LOGITS, place, LABELS, 1), delimiter=",")
    np.savetxt(tmp_path / "new.csv", LOGITS, delimiter=",")
    for fitted in (fit(tmp_path / "val.csv"), fit(named("{}", LOGITS) | {"label": LABELS})):
        np.testing.assert_allclose(fitted.predict(tmp_path / "new.csv").filter(regex="^p_"), PROBS)


@pytest.mark.parametrize("first", [1, -1])
def test_labels_may_count_from_elsewhere_and_later_files_count_alike(first):
    assert fit((LOGITS, LABELS + first)).labels == [str(first + i) for i in range(3)]
    table = pd.DataFrame(named("{}", LOGITS) | {"label": LABELS + first})
    some = (LABELS < 2) if first == 1 else (LABELS > 0)
    found = calibrant.evaluate(fit(table), table[some]).results["methods"]["map"]["metrics"]["test"]
    assert found["accuracy"]["value"] == pytest.approx((LOGITS.argmax(1) == LABELS)[some].mean())


def test_signed_labels_go_by_sentiment():
    data = named("{}", LOGITS, ["positive", "negative", "neutral"]) | {"label": np.array([1, -1, 0])[LABELS]}
    assert read(data, "logits")[1].targets.tolist() == LABELS.tolist()


def test_stars_match_their_numbers():
    stars = Task("multiclass", ("1 star", "2 stars", "3 stars", "4 stars", "5 stars"))
    assert array_rows(np.zeros((3, 5)), [1, 2, 3], stars, "logits", "val").targets.tolist() == [0, 1, 2]
    val = array_rows(np.zeros((3, 5)), [0, 2, 4], stars, "logits", "val")
    test = array_rows(np.zeros((3, 5)), [1, 2, 3], stars, "logits", "test", val.columns)
    assert (val.targets.tolist(), test.targets.tolist()) == ([0, 2, 4], [1, 2, 3])


@pytest.mark.parametrize(
    ("kind", "labels", "message"),
    [
        ("logits", expit(ODDS + NOISE), "soft labels"),
        ("probs", expit(ODDS + NOISE), "soft labels"),
        ("logits", np.where(NOISE > 1, -100, FLAGS), "-100.*rows to ignore"),
        ("logits", np.where(NOISE > 1, -1, FLAGS), "-1.*rows to ignore"),
    ],
)
def test_one_logit_does_not_become_a_regression(kind, labels, message):
    with pytest.raises(calibrant.InputError, match=message):
        fit((ODDS if kind == "logits" else expit(ODDS), labels), kind)


def test_one_output_may_still_be_a_regression_or_have_other_labels():
    assert fit((expit(ODDS) + NOISE / 9, expit(ODDS))).task == "regression"
    assert fit((ODDS, expit(ODDS)), task="regression").task == "regression"
    assert fit((ODDS, FLAGS + 1)).labels == ["1", "2"]


def test_a_predictor_takes_only_the_kind_of_scores_that_it_was_fitted_on(tmp_path):
    fit((ODDS, FLAGS)).save(tmp_path)
    one, many = calibrant.load(tmp_path), fit(named("logit_{}", LOGITS) | {"label": LABELS})
    for fitted, probs in (
        (one, expit(ODDS)),
        (many, PROBS[:1]),
        (many, pd.DataFrame(named("p_{}", PROBS.round(2)))),
    ):
        with pytest.raises(calibrant.InputError, match="probabilities, not logits"):
            fitted.predict(probs)
    assert len(one.predict(np.array([0.3, 0.9]))) == len(many.predict(PROBS[:2] / 2)) == 2
    with pytest.raises(calibrant.InputError, match="not a probability"):
        fit((PROBS, LABELS), "probs").predict(LOGITS)


def test_a_sorted_stream_may_pass_through_0_to_1_and_each_chunk_may_warn(files, caplog):
    stream = pd.DataFrame({"logit": np.r_[np.linspace(-3, 0, 4096), np.linspace(0, 1, 100)]})
    assert len(fit({"logit": ODDS, "label": FLAGS}).predict(stream)) == 4196
    fitted = calibrant.fit(files / "model", "map", val=reviews(30, 0), detector="none")
    fitted.predict(["", *["fun"] * 4100, ""])
    assert len(re.findall("1 blank text", caplog.text)) == 2
    for labels in (["x", "y", "z"], ("x", "y", "z"), pd.Categorical(["x", "y", "z"])):
        assert fitted.predict((["fun", "bad", "okay"], labels))["text"].tolist() == ["fun", "bad", "okay"]


def test_class_labels_are_matched_by_name_in_torch_format_too():
    datasets = pytest.importorskip("datasets")

    def targets(names, labels):
        data = datasets.Dataset.from_dict({"input_ids": [[5, 6]] * len(labels), "label": labels})
        data = data.cast_column("label", datasets.ClassLabel(names=names)).with_format("torch")
        source = Classifier(task=Task("multiclass", tuple(PETS)))
        return source.read(
            open_rows(data, "val", "required"), "val", "required", Columns()
        ).rows.targets.tolist()

    assert targets(["fox", "cat", "dog"], [0, 1, 2]) == [2, 0, 1]
    assert targets(["a", "b", "c"], [0, 1, 2]) == [0, 1, 2]
    with pytest.raises(calibrant.InputError, match="unknown label 'wolf'"):
        targets(["dog", "wolf", "cat"], [0, 1, 2])
    with pytest.raises(calibrant.InputError, match="rows to ignore"):
        targets(["a", "b", "c"], [0, 1, -1])


TURN = np.array([1, 2, 0])


@pytest.mark.parametrize(
    "data",
    [
        named("logit_{}", LOGITS, range(3)) | {"label": TURN[LABELS]},
        named("{}", LOGITS) | {"label": TURN[LABELS]},
        named("{}", LOGITS) | {"label": TURN[LABELS] + 1},
        named("{}", LOGITS) | {"label": PETS[2 - LABELS]},
        {"logits": LOGITS.tolist(), "label": 2 - LABELS},
        {"logit": ODDS, "label": 1 - FLAGS},
        named("{}", np.pad(LOGITS, ((0, 0), (0, 2)), constant_values=-9.5), range(5)) | {"label": LABELS + 1},
    ],
    ids=lambda data: f"{next(iter(data))} {data['label'][0]}",
)
def test_another_order_is_refused_and_the_advice_works(data):
    with pytest.raises(calibrant.InputError, match="another order") as refusal:
        fit(data)
    flags = shlex.split(re.search("pass (.*)\\. Otherwise", str(refusal.value))[1])
    given = {flag: value.split(",") for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    task, rows = read(data, "logits", given["--labels"], scores=given.get("--score-columns", ()))
    answers = rows.scores > 0 if task.kind == "binary" else rows.scores.argmax(1)
    assert (answers == rows.targets).mean() > 0.75


def test_other_splits_are_checked_too():
    wrong = pd.DataFrame(named("{}", LOGITS) | {"label": 2 - LABELS})
    val = wrong.assign(label=LABELS)
    for attempt in (
        lambda: calibrant.compare(scores="logits", val=val, test=wrong),
        lambda: calibrant.compare(scores="logits", val=val, shift={"other": wrong}),
        lambda: calibrant.evaluate(fit(val), wrong),
    ):
        with pytest.raises(calibrant.InputError, match="'0' fits the output 'fox'"):
            attempt()
    assert "another order" in calibrant.evaluate(fit(val), wrong.assign(label=PETS[2 - LABELS])).warnings[0]


def split_of(logits, labels, kind="multiclass"):
    task = Task(kind, tuple(map(str, range(logits.shape[1]))))
    return task, Split("val", array_rows(logits, labels, task, "logits", "val"), None), torch.tensor(logits)


def is_refused(*arguments):
    try:
        check_reading(*split_of(*arguments))
    except calibrant.InputError:
        return True
    return False


def test_many_classes_and_independent_labels_in_another_order():
    rng = np.random.default_rng(0)
    logits, labels = drawn(3000, 40)
    assert is_refused(logits[:300, rng.permutation(40)], labels[:300])
    assert is_refused(logits[:, [1, 0, *range(2, 40)]], labels)
    member = rng.random((500, 8)) < expit(logits[:500, :8] - 3)
    assert is_refused(logits[:500, [1, 0, *range(2, 8)]], member, "multilabel")
    assert not is_refused(logits[:500, :8], member, "multilabel")
    assert not is_refused(logits[500:1000, :8], member, "multilabel")


@pytest.mark.parametrize("classes", [2, 3, 20])
def test_a_merely_bad_model_is_not_refused(classes):
    for seed, rows in enumerate([10, 30, 100, 1000] * 5):
        logits, labels = drawn(rows, classes, seed)
        noise, bias = drawn(rows, classes, 99 + seed)[0], 9 * np.eye(classes)[0]
        rare = (labels > 0) | (np.arange(rows) % 20 == 0)
        assert not (is_refused(noise, labels) or is_refused(logits + 3 * noise, labels))
        assert not is_refused((logits + bias)[rare], labels[rare])


def test_what_random_weights_might_do_by_luck_is_only_a_warning():
    weak = (LOGITS + 0.55 * drawn(400, 3, 1)[0])[:, TURN]
    assert "another order" in check_reading(*split_of(weak / 20, LABELS))[0]
    assert is_refused(weak, LABELS) and is_refused(LOGITS[:, TURN] / 20, LABELS)
