import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.data import Columns, array_rows, infer_array_task, read_table
from calibrant.data.scored.arrays import labelled_rows
from calibrant.data.scored.outputs import choose_outputs
from tests.data.reading import FEELINGS, MOODS, SPAM, VALUE, rows_of

PROBS = np.array([[0.7, 0.2, 0.1], [0.0, 0.25, 0.75], [0.3, 0.3, 0.4]])


def classes_of(source):
    return choose_outputs(read_table(source, "val"), Columns(), "probs", None).labels


@pytest.mark.parametrize("prefix", ["", "p_"])
def test_class_columns_are_matched_by_name(prefix):
    data = {"id": [7, 3, 9], "text": ["a", "b", "c"], "label": ["negative", "positive", "neutral"]}
    data |= {prefix + MOODS.labels[i]: PROBS[:, i] for i in (2, 0, 1)}
    assert classes_of(data) == ("positive", "negative", "neutral")
    rows = rows_of(data, scores="probs")
    assert np.isfinite(rows.scores).all()
    np.testing.assert_allclose(softmax(rows.scores, 1), PROBS, atol=1e-12)
    assert (rows.texts, rows.targets.tolist(), len(rows)) == (None, [0, 2, 1], 3)


def test_numbered_columns_beside_a_saved_index(save):
    path = save(",label,1,0\n5,spam,2.5,-1\n2,ham,0.5,3\n")
    assert classes_of(path) is None
    assert rows_of(path, SPAM, scores="logits").scores.tolist() == [[-1, 2.5], [3, 0.5]]


@pytest.mark.parametrize(
    ("cell", "read"),
    [(" 1e3 ", 1000), ("−2", -2), ("1,5", 1.5), (True, 1)]
    + [(cell, None) for cell in ("1_0", "inf", "", None, 10**400, np.array([1.0]))],
    ids=lambda value: str(value)[:8],
)
@pytest.mark.parametrize("others", [str, int])
def test_one_odd_cell_among_plain_numbers(cell, read, others):
    cells = np.array([[others(3 * row + column) for column in range(3)] for row in range(4)], dtype=object)
    cells[2, 1] = cell
    table = read_table(pd.DataFrame(cells, columns=["a", "b", "c"]), "val")
    if read is None:
        with pytest.raises(InputError, match="row 3: column 'b'"):
            table.numbers(["c", "b"])
    else:
        assert table.numbers(["c", "b"]).tolist() == [[2, 1], [5, 4], [8, read], [11, 10]]


def test_a_number_in_round_brackets_is_not_a_list():
    with pytest.raises(InputError):
        rows_of({"label": [1, 0], "logit": ["(2.5)", "(0.1)"]}, SPAM, scores="logits")


def test_a_class_may_be_called_id():
    data = {"label": ["id", "en"], "id": [0.9, 0.2], "en": [0.1, 0.8]}
    assert classes_of(data) == ("id", "en")


def test_one_column_serves_binary_and_regression():
    rows = rows_of({"label": [1, 0], "score": [1.0, 0.2]}, SPAM, scores="probs")
    np.testing.assert_allclose(expit(rows.scores), [[1], [0.2]])
    rows = rows_of({"label": [1.5, 2], "prediction": [1.0, 0.2]}, VALUE, scores="logits")
    assert (rows.scores.tolist(), rows.targets.tolist(), rows.warnings) == ([[1], [0.2]], [[1.5], [2]], ())
    with pytest.raises(InputError, match="no column of scores for 'spam'"):
        rows_of({"label": [1, 0], "p_ham": [0.1, 0.2]}, SPAM, scores="probs")


def test_independent_probabilities_need_not_sum_to_one():
    rows = array_rows(PROBS / 2, [[0, 2], [], ["anger"]], FEELINGS, "probs", "val")
    np.testing.assert_allclose(expit(rows.scores), PROBS / 2, atol=1e-12)
    assert rows.targets.tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]


def test_a_probability_may_overshoot_by_rounding():
    rows = array_rows(np.array([1.00001, 1, -1e-5, 0]), None, SPAM, "probs", "val")
    assert rows.scores[0] == rows.scores[1] == -rows.scores[2] == -rows.scores[3]


def test_the_stated_kind_is_checked_and_never_overruled():
    with pytest.raises(InputError, match="--scores probs"):
        array_rows(PROBS, None, MOODS, "logits", "val")
    rows = array_rows(PROBS, None, FEELINGS, "logits", "val")
    assert rows.scores.tolist() == PROBS.tolist()
    assert "--scores probs" in rows.warnings[0]
    assert array_rows(PROBS / 2, None, MOODS, "logits", "val").warnings == ()


def test_rounded_probabilities_pass():
    probs = np.random.default_rng(0).dirichlet(np.ones(20), 200).round(2)
    assert (
        len(array_rows(probs, None, Task("multiclass", tuple("abcdefghijklmnopqrst")), "probs", "val")) == 200
    )


@pytest.mark.parametrize(
    ("scores", "labels", "message"),
    [
        (PROBS - 0.05, None, "row 2: -0.05 is not a probability"),
        (PROBS / 2, None, "row 1: the probabilities sum to 0.5"),
        (np.where(PROBS == 0, np.nan, PROBS), None, "row 2: nan"),
        (PROBS[:, :2], None, "shape"),
        (PROBS[:0], None, "shape"),
        (PROBS, [0, 1], "3 rows of scores but 2 labels"),
        (PROBS, [0, 1, 3], "row 3.*'3'"),
    ],
)
def test_bad_arrays(scores, labels, message):
    with pytest.raises(InputError, match=message):
        array_rows(scores, labels, MOODS, "probs", "val")


@pytest.mark.parametrize(
    ("values", "outputs", "kind", "targets"),
    [
        (np.array([2, 0]), 3, "multiclass", [2, 0]),
        (np.array([[2], [0]]), 3, "multiclass", [2, 0]),
        (np.eye(3)[[2, 0]], 3, "multiclass", [2, 0]),
        (np.array([[1, 1, 0], [0, 0, 0]], dtype=bool), 3, "multilabel", [[1, 1, 0], [0, 0, 0]]),
        (np.array([1.0, 0.0]), 1, "binary", [[1], [0]]),
        ([1, 0], 2, "binary", [[1], [0]]),
        (np.array([0.5, 7.0]), 1, "regression", [[0.5], [7]]),
        (np.array([[0.5, 1], [2, 3]]), 2, "regression", [[0.5, 1], [2, 3]]),
    ],
)
def test_array_labels(values, outputs, kind, targets):
    task = infer_array_task(values, outputs=outputs, names=None, declared=None)
    assert (task.kind, labelled_rows(values, task, "val").targets.tolist()) == (kind, targets)
