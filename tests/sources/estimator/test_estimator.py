import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.ensemble import HistGradientBoostingClassifier, VotingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import calibrant
from calibrant import InputError
from tests.sources.estimator.case import FEATURES, animals, fitted
from tests.training.samples import rows

SAVED = Path(__file__).parent / "saved"
VAL, NEW = animals(150, 0), animals(20, 1)
X = np.random.RandomState(0).normal(size=(120, 3))
Y = X + np.random.RandomState(1).normal(size=X.shape) > 0


def as_it_is(model, val, **options):
    return calibrant.fit(model, "map", val=val, **options)


def probabilities(predictor, data):
    return predictor.predict(data)[[f"p_{label}" for label in predictor.labels]].to_numpy()


def test_columns_go_by_name_and_a_file_is_read_as_the_frame_was(tmp_path):
    model = HistGradientBoostingClassifier(max_iter=5).fit(
        animals(200, 9)[FEATURES], animals(200, 9)["label"]
    )
    predictor = as_it_is(model, VAL.assign(id=range(150)).iloc[:, ::-1], labels=["cow", "bee", "ant"])
    assert predictor.labels == ["ant", "bee", "cow"] and NEW["weight"].isna().any()
    NEW.to_csv(tmp_path / "new.csv")
    for data in (NEW.iloc[:, ::-1], tmp_path / "new.csv", NEW.to_dict("records")):
        np.testing.assert_allclose(
            probabilities(predictor, data), model.predict_proba(NEW[FEATURES]), atol=1e-6
        )
    with pytest.raises(InputError, match="no column 'weight'"):
        predictor.predict(NEW.drop(columns="weight"))
    with pytest.raises(InputError, match="row 1: column 'size' holds 'big'"):
        predictor.predict(NEW.assign(size="big"))


def test_val_may_be_a_file_or_a_pair(tmp_path):
    VAL.to_csv(tmp_path / "val.csv", index=False)
    model = fitted()
    first, *others = (
        probabilities(calibrant.fit(model, "temperature", val=val), NEW)
        for val in (VAL, tmp_path / "val.csv", (VAL[FEATURES], VAL["label"]))
    )
    np.testing.assert_allclose(others, [first, first], atol=1e-6)


def test_labels_that_are_numbers_go_by_classes():
    labels = np.array([2, 5, 1])[X.argmax(1)]
    model = LogisticRegression().fit(X, labels)
    frame = pd.DataFrame(X, columns=list("abc")).assign(target=labels)
    for val, data in (((X, labels), X), (frame, frame), (frame, X)):
        assert as_it_is(model, val).predict(data)["prediction"].tolist() == list(map(str, model.predict(X)))


@pytest.mark.filterwarnings("error")
def test_features_named_by_numbers_keep_their_names():
    frame = pd.DataFrame(X, columns=list("012"))
    model = LogisticRegression().fit(frame, Y[:, 0])
    predictor = as_it_is(model, frame.assign(sick=Y[:, 0]))
    np.testing.assert_allclose(probabilities(predictor, frame[list("210")]), model.predict_proba(frame))


def test_decision_values_by_pair_become_scores_by_class():
    by_pair, by_class = (fitted(SVC(decision_function_shape=shape)) for shape in ("ovo", "ovr"))
    expected = softmax(by_class.decision_function(NEW), 1)
    np.testing.assert_allclose(probabilities(as_it_is(by_pair, VAL), NEW), expected, atol=1e-6)


@pytest.mark.parametrize("last", [DecisionTreeClassifier(random_state=0), VotingClassifier([("a", SVC())])])
def test_zeros_get_a_floor_near_the_rate_of_mistakes(last):
    model = fitted(last)
    confidence = calibrant.fit(model, "temperature", val=VAL).predict(VAL)["confidence"]
    assert confidence.mean() == pytest.approx((model.predict(VAL) == VAL["label"]).mean(), abs=0.03)


def test_several_labels():
    tree, linear = (
        DecisionTreeClassifier(max_depth=1).fit(X, Y),
        OneVsRestClassifier(LogisticRegression()).fit(X, Y),
    )
    predictor = as_it_is(tree, (X, pd.DataFrame(Y, columns=list("abc"))))
    assert (predictor.task, predictor.labels) == ("multilabel", list("abc"))
    np.testing.assert_allclose(
        probabilities(predictor, X).T, np.array(tree.predict_proba(X))[..., 1], atol=1e-6
    )
    predictor = as_it_is(linear, (X, Y), scores="logits")
    np.testing.assert_allclose(probabilities(predictor, X), expit(linear.decision_function(X)), atol=1e-6)


def test_a_regressor_of_whole_numbers_stays_one():
    frame = pd.DataFrame(X, columns=list("abc")).assign(rooms=Y.sum(1))
    model = LinearRegression().fit(frame[list("abc")], frame["rooms"])
    found = calibrant.fit(model, "temperature", val=frame).predict(frame)
    np.testing.assert_allclose(found["prediction"], model.predict(frame[list("abc")]), atol=1e-5)
    assert found["std"].mean() == pytest.approx((found["prediction"] - frame["rooms"]).std(), rel=0.1)


def test_texts_and_sparse_rows():
    frame = rows(60)
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(frame["text"], frame["label"])
    matrix, expected = model[0].transform(frame["text"]), model.predict_proba(frame["text"])
    for predictor, data in (
        (as_it_is(model, frame.rename(columns={"text": "review"})), frame["text"].tolist()),
        (as_it_is(model, (frame["text"], frame["label"])), frame),
        (as_it_is(model[1], (matrix, frame["label"])), matrix),
    ):
        np.testing.assert_allclose(probabilities(predictor, data), expected, atol=1e-6)
        assert predictor.source.probes.scores.std(0).min() > 1e-3


def test_a_function_never_sees_labels_and_its_kind_of_scores_is_not_guessed():
    model = fitted()

    def chances(frame):
        assert list(frame) == FEATURES
        return pd.DataFrame(model.predict_proba(frame), columns=model.classes_).iloc[:, ::-1]

    for function in (chances, lambda frame: np.log(chances(frame)).to_dict("records")):
        np.testing.assert_allclose(
            probabilities(as_it_is(function, VAL), NEW), chances(NEW[FEATURES]), atol=1e-6
        )
    answers = as_it_is(lambda frame: model.predict(frame).tolist(), VAL).predict(NEW)["prediction"]
    assert answers.tolist() == model.predict(NEW).tolist()

    def score(values):
        return expit(values[:, 0])

    with pytest.raises(InputError, match="scores='probs'"):
        as_it_is(score, (X, Y[:, 0]))
    for kind, expected in (("probs", score(X)), ("logits", expit(score(X)))):
        np.testing.assert_allclose(
            probabilities(as_it_is(score, (X, Y[:, 0]), scores=kind), X)[:, 1], expected
        )
    with pytest.raises(InputError, match="whole numbers"):
        as_it_is(lambda values: values.argmax(1), (X, X.argmax(1)))
    with pytest.raises(InputError, match="NotFittedError"):
        as_it_is(LogisticRegression(), (X, Y[:, 0]))


def test_only_the_same_estimator_is_taken_and_no_row_is_saved(tmp_path):
    model, val = fitted(), VAL.assign(owner=[f"person{at}" for at in range(150)])
    (predictor := as_it_is(model, val)).save(tmp_path / "a")
    calibrant.load(tmp_path / "a", model=pickle.loads(pickle.dumps(model)))
    for other in (fitted(seed=8), fitted(LogisticRegression(C=0.9)), len):
        with pytest.raises(InputError, match="not the Pipeline"):
            calibrant.load(tmp_path / "a", model=other)
    with pytest.raises(InputError, match="model="):
        calibrant.load(tmp_path / "a")
    with pytest.raises(InputError, match="pickle"):
        predictor.save(tmp_path / "b", include_model=True)
    whole = as_it_is(
        lambda frame: model.predict_proba(frame), val.astype({"owner": "category"}), labels=model.classes_
    )
    whole.save(tmp_path / "c")
    assert "person" not in (tmp_path / "c" / "predictor.json").read_text()
    sizes = np.array(whole.source.probes.columns[0])
    assert np.abs(sizes[:, None] - val["size"].to_numpy()).min() > 1e-5
    model.fit(VAL[FEATURES], VAL["label"])
    with pytest.raises(InputError, match="has changed"):
        predictor.predict(NEW)


def test_equal_rows_of_coarse_features_are_not_taken_for_copies():
    random = np.random.RandomState(0)
    flags = random.randint(2, size=(400, 2))
    labels = flags.sum(1) + random.normal(size=400) > 1
    result = calibrant.compare(LogisticRegression().fit(flags, labels), val=(flags, labels), methods="map")
    assert result.results["splits"]["test"]["rows"] == pytest.approx(400 / 3, abs=3)


def by_hand(frame):
    return np.stack([frame["size"], frame["colour"] == "black", -frame["size"]], 1)


def test_a_saved_predictor_still_predicts_the_same():
    found = probabilities(calibrant.load(SAVED, model=by_hand), NEW)[:5]
    np.testing.assert_allclose(found, np.loadtxt(SAVED / "expected.txt"), atol=1e-6)


if __name__ == "__main__" and not SAVED.exists():
    (made := calibrant.fit(by_hand, "temperature", val=VAL, labels=["bee", "ant", "cow"])).save(SAVED)
    np.savetxt(SAVED / "expected.txt", probabilities(made, NEW)[:5], "%.8f")
