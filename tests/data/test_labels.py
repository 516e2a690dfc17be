import numpy as np
import pytest

from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.data import Columns, infer_task, read_label_map, read_label_names, read_table
from calibrant.data.targets.discover import discover_task
from tests.data.reading import FEELINGS, MOODS, SPAM, VALUE, labelled, rows_of

A, B = ["the first long text", "the second long text"], ["another long text", "one more long text"]
STARS = Task("multiclass", ("1", "2", "3", "4", "5"))


@pytest.mark.parametrize(
    "labels",
    [
        [" POSITIVE", "Ｎegative"],
        [2, 0],
        ["2.0", "0.0"],
        [2.0, 0.0],
        ["LABEL_2", "LABEL_0"],
        [["positive"], ["negative"]],
        [[0, 0, 1], [1, 0, 0]],
    ],
)
def test_single_labels(labels):
    targets = rows_of(labelled(labels)).targets
    assert (targets.tolist(), targets.dtype) == ([2, 0], np.int64)


@pytest.mark.parametrize(
    "labels",
    [
        ["0,2", "1", "[]"],
        ["joy|fear", "Anger", "[]"],
        ["joy; fear", "anger;", "[]"],
        ["0 2", "1", "[]"],
        ["['joy', 'fear']", '["anger"]', "[]"],
        ["['joy' 'fear']", "[1]", "[]"],
        ["[1. 0. 1.]", "[0. 1. 0.]", "[0. 0. 0.]"],
        [np.array([0, 2]), ("anger",), []],
    ],
)
def test_label_sets(labels):
    assert rows_of(labelled(labels), FEELINGS).targets.tolist() == [[1, 0, 1], [0, 1, 0], [0, 0, 0]]


def test_a_column_for_each_label_in_any_order():
    data = {"Fear": ["TRUE", "no"], "text": A, "unclear": [0, 1], "anger": [0, 1.0], "is_joy": ["1", "0"]}
    assert rows_of(data, FEELINGS).targets.tolist() == [[1, 0, 1], [0, 1, 0]]
    with pytest.raises(InputError, match="none for 'fear'"):
        rows_of({"text": A, "joy": [0, 1], "anger": [1, 0]}, FEELINGS)


@pytest.mark.parametrize("labels", [["spam", "HAM"], [1, 0], [True, False], ["yes", "no"], [1, -1]])
def test_binary_labels(labels):
    assert rows_of(labelled(labels), SPAM).targets.tolist() == [[1], [0]]


def test_true_means_yes_wherever_yes_stands():
    assert rows_of(labelled([True, False]), Task("binary", ("yes", "no"))).targets.tolist() == [[0], [1]]


def test_names_with_separators_or_that_differ_only_by_case():
    task = Task("multilabel", ("US", "us", "food, drink"))
    targets = rows_of(labelled(["us", "food, drink", "US|food, drink"]), task).targets
    assert targets.tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 1]]


@pytest.mark.parametrize(
    ("labels", "targets", "warns"), [([1, 5], [0, 4], False), ([0, 4], [0, 4], True), ([1, 4], [0, 3], True)]
)
def test_names_that_are_numbers(labels, targets, warns):
    rows = rows_of(labelled(labels), STARS)
    assert (rows.targets.tolist(), bool(rows.warnings)) == (targets, warns)


@pytest.mark.parametrize(
    ("task", "labels", "message"),
    [
        (MOODS, ["neutral", "positiv"], "row 2.*'positiv'. Did you mean 'positive'"),
        (MOODS, [1, 3], "row 2.*index from 0 to 2"),
        (MOODS, [1, 1.5], "'1.5'"),
        (MOODS, ["neutral", None], "row 2.*blank"),
        (MOODS, ["neutral", "0,1"], "row 2.*--task multilabel"),
        (STARS, [5, 0], "row 2.*'0'"),
        (SPAM, [-1, -1], "'-1'"),
        (VALUE, ["1,234", "2"], "row 1.*'1,234'"),
        (VALUE, ["1.234", "0,5"], "row 2.*'0,5'"),
        (VALUE, [1.0, np.inf], "row 2.*finite"),
    ],
)
def test_bad_labels(task, labels, message):
    with pytest.raises(InputError, match=message):
        rows_of(labelled(labels), task)


def test_regression_targets(save):
    targets = rows_of(save("id;text;score\n1;a b;0,5\n2;c d;1,234\n3;e f;-2\n"), VALUE).targets
    assert (targets.tolist(), targets.dtype) == ([[0.5], [1.234], [-2]], np.float64)
    both = Task("regression", ("x", "z"))
    assert rows_of({"z": [1, 2], "text": A, "x": [3, 4]}, both).targets.tolist() == [[3, 1], [4, 2]]
    with pytest.raises(InputError, match="line 4 is a total"):
        rows_of(save("text,score\na b,1.5\nc d,2\nTotal,3.5\n"), VALUE)


@pytest.mark.parametrize(
    ("data", "text", "pair", "label"),
    [
        ({"idx": [0, 1], "sentence": A, "label": [1, 0], "verified": [0, 1]}, "sentence", None, "label"),
        ({"user": ["al", "bo"], "Inhalt": A, "Art": ["spam", "ham"], "seen": [0, 1]}, "Inhalt", None, "Art"),
        ({"text": A, "label": [1, 0], "label_text": ["spam", "ham"]}, "text", None, "label"),
        ({"text": A, "prediction": ["ham", "ham"], "class": [1, 0]}, "text", None, "class"),
        ({"text": A, "spam": [1, 0], "seen": [0, 1]}, "text", None, "spam"),
        ({"hypothesis": B, "premise": A, "label": [1, 0]}, "premise", "hypothesis", "label"),
        ({"question": A, "sentence": B, "label": [1, 0]}, "question", "sentence", "label"),
    ],
)
def test_columns_are_found(data, text, pair, label):
    rows = rows_of(data, SPAM)
    assert rows.columns == Columns(text, pair, label)
    assert (rows.texts, rows.pairs, rows.targets.tolist()) == (A, pair and B, [[1], [0]])
    assert f"text from {text!r}" in rows.note


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"left": A, "right": B, "label": [0, 1]}, "'left', 'right'.*--text-column"),
        ({"text": A, "first": [0, 1], "second": [1, 1]}, "'first', 'second'.*--label-column"),
        ({"text": A, "label": [0, 1], "label_text": ["spam", "ham"]}, "'label', 'label_text'"),
        ({"text": A, "label": ["good", "bad"], "seen": [0, 1]}, "unknown label 'good'"),
        ({"text": A}, "No column of labels"),
        ({"id": [4, 9], "label": [0, 1]}, "No column of texts"),
    ],
)
def test_doubt_is_an_error(data, message):
    with pytest.raises(InputError, match=message):
        rows_of(data, SPAM)


def test_flags_choose_columns_by_name_or_position(save):
    path = save(f"{A[0]},{B[0]},1,7\n{A[1]},{B[1]},0,\n")
    rows = rows_of(path, SPAM, text="2", text_pair="1", label="3", group="4")
    assert (rows.texts, rows.pairs, rows.groups) == (B, A, ["7", ""])
    with pytest.raises(InputError, match=r"no column 'body', which --text-column names\. No header"):
        rows_of(path, SPAM, text="body")


def test_a_predictors_columns_are_preferred_but_positions_are_checked(save):
    assert rows_of({"left": A, "right": B}, labels="none", prefer=Columns("Right")).texts == B
    path = save(f"10\t{A[0]}\tneutral\n11\t{A[1]}\tpositive\n", "a.tsv")
    assert rows_of(path, prefer=Columns("1", label="2")).columns == Columns("2", label="3")
    pairs = Columns("left", "right")
    assert rows_of({"sentence1": A, "sentence2": B}, labels="none", prefer=pairs).pairs == B
    with pytest.raises(InputError, match="fitted on pairs"):
        rows_of({"text": A}, labels="none", prefer=pairs)


def test_optional_labels_and_blank_texts():
    rows = rows_of({"index": [0, 1], "text": ["fine", None], "seen": [1, 0]}, SPAM, labels="optional")
    assert (rows.texts, rows.targets, len(rows)) == (["fine", ""], None, 2)
    assert "1 blank text" in rows.warnings[0]


def task_of(data, outputs, names=None, declared=None):
    table = read_table(labelled(data) if isinstance(data, list) else data, "val")
    return infer_task(table, Columns(), outputs=outputs, names=names, declared=declared)


@pytest.mark.parametrize(
    ("data", "outputs", "names", "declared", "expected"),
    [
        ([0, 2], 3, None, None, Task("multiclass", ("0", "1", "2"))),
        (["neutral"], 3, MOODS.labels, None, MOODS),
        (["joy|fear", "joy"], 3, FEELINGS.labels, None, FEELINGS),
        (["joy"], 3, FEELINGS.labels, "multilabel", FEELINGS),
        ({"text": A, "joy": [1, 0], "anger": [0, 0], "fear": [0, 0]}, 3, FEELINGS.labels, None, FEELINGS),
        (["spam"], 2, SPAM.labels, "multiclass", SPAM),
        (["0,1", "1"], 2, None, None, Task("multilabel", ("0", "1"))),
        ([0, 1], 1, None, None, Task("binary", ("0", "1"))),
        (["Yes", "no"], 1, None, None, Task("binary", ("no", "yes"))),
        (["spam", "ham"], 1, SPAM.labels, None, SPAM),
        (["spam", "ham"], 1, ["spam"], None, SPAM),
        ({"text": A, "toxic": [0, 1]}, 1, ["toxic"], None, Task("binary", ("not toxic", "toxic"))),
        ([0.5, 3], 1, None, None, VALUE),
        ([0, 1], 1, None, "regression", VALUE),
    ],
)
def test_tasks(data, outputs, names, declared, expected):
    assert task_of(data, outputs, names, declared) == expected


@pytest.mark.parametrize(
    ("data", "outputs", "names", "declared", "message"),
    [
        (["joy", "fear"], 3, None, None, "Pass --labels"),
        (["spam", "ham"], 1, None, None, "Pass --labels"),
        ({"text": A, "joy": [1, 0], "anger": [0, 1]}, 2, None, None, "Pass --labels"),
        ([0, 1], 3, SPAM.labels, None, "3 outputs, but there are 2"),
        ([0, 1], 3, ["joy", "fear", "joy"], None, "2 of its outputs the name 'joy'"),
        ([0, 1], 3, None, "binary", "one or two outputs"),
        (["a", "b", "c"], 1, None, None, "two labels or numbers"),
    ],
)
def test_tasks_that_cannot_be_told(data, outputs, names, declared, message):
    with pytest.raises(InputError, match=message):
        task_of(data, outputs, names, declared)


def test_the_mark_for_rows_to_ignore_does_not_become_a_class():
    with pytest.raises(InputError, match="rows to ignore"):
        discover_task(read_table(labelled([0, 1, -100]), "train"), Columns(), names=None, declared=None)


def test_label_names(save):
    assert read_label_names(save("\ufeffham\r\n spam\n\n", "a.txt")) == SPAM.labels
    assert read_label_names(save('["ham", "spam"]', "a.json")) == SPAM.labels
    assert read_label_names("ham, spam") == SPAM.labels
    with pytest.raises(InputError, match="'ham' 2 times"):
        read_label_names(["ham", "ham"])
    with pytest.raises(InputError, match="Cannot read"):
        read_label_names("no-such-labels.txt")


FINE = ("joy", "love", "anger", "fear")
GROUPS = {"joy": ["joy", "Love"], "fear": [3], "rage": ["anger"]}
PROBS = np.array([[0.1, 0.2, 0.3, 0.4]])


@pytest.mark.parametrize(
    ("kind", "targets", "pooled"),
    [("multiclass", [1, 0], [3 / 7, 4 / 7]), ("multilabel", [[0, 1], [1, 0]], [0.2, 0.4])],
)
def test_coarse_labels_win_and_pool(kind, targets, pooled):
    task = Task(kind, FINE)
    rows = rows_of(labelled(["fear", "joy"]), task, label_map=read_label_map(GROUPS, task))
    assert (rows.coarse.task, rows.coarse.members) == (Task(kind, ("joy", "fear")), ((0, 1), (3,)))
    assert rows.targets.tolist() == targets
    np.testing.assert_allclose(rows.coarse.pool(PROBS), [pooled])


def test_label_maps_with_fine_or_faulty_files():
    task = Task("multiclass", FINE)
    label_map = read_label_map(GROUPS, task)
    for fine in (["love", "joy"], [1, 0]):
        rows = rows_of(labelled(fine), task, label_map=label_map)
        assert (rows.coarse, rows.targets.tolist()) == (None, [1, 0])
    with pytest.raises(InputError, match="unknown label 'love'"):
        rows_of(labelled(["rage", "love"]), task, label_map=label_map)
    with pytest.raises(InputError, match="1 group"):
        rows_of(labelled(["rage", "rage"]), task, label_map=label_map)
    for bad, message in [
        ({"a": ["jo"]}, "Did you mean 'joy'"),
        ({"a": [0], "b": [0]}, "2 groups"),
        ({"a": "b"}, "list"),
    ]:
        with pytest.raises(InputError, match=message):
            read_label_map(bad, task)


def test_a_numbered_column_may_be_named_by_an_int():
    rows = [["a fine day", "positive", "neutral"], ["a bad day", "negative", "neutral"]]
    assert rows_of(rows, label=3).targets.tolist() == [1, 1]


def test_a_wholly_blank_label_column_is_no_labels_where_they_are_optional():
    rows = rows_of(labelled(["", None]), labels="optional")
    assert rows.targets is None and "read as unlabelled" in rows.warnings[0]
    with pytest.raises(InputError, match="is blank"):
        rows_of(labelled(["", "neutral"]), labels="optional")


@pytest.mark.parametrize(
    ("attempt", "advice"),
    [
        (lambda: rows_of(["a.csv", "b.csv"]), "list of Path"),
        (lambda: rows_of("s3://bucket/val.csv"), "Download it first"),
    ],
)
def test_a_value_in_the_wrong_form_is_told_the_right_one(attempt, advice):
    with pytest.raises(InputError, match=advice):
        attempt()
