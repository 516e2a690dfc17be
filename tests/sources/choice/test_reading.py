import json

import pandas as pd
import pytest

from calibrant.core.errors import InputError
from calibrant.data import Columns, read_rows, read_table
from calibrant.data.questions.multiple_choice import has_options, option_task

TEXTS, KEYS = ["iron", "wood", "wet\n glass"], ["1", "2", "3"]
PROMPT = "Which?\nA. iron\nB. wood\nC. wet glass\nAnswer:"
LAYOUTS = {
    "hub": {"question": "Which?", "choices": {"text": TEXTS, "label": KEYS}, "answerKey": "2"},
    "hub-openbookqa": {
        "question_stem": "Which?",
        "choices": {"text": TEXTS, "label": list("ABC")},
        "answerKey": "B",
    },
    "ai2": {
        "question": {
            "stem": "Which?",
            "choices": [{"text": t, "label": k} for t, k in zip(TEXTS, KEYS, strict=True)],
        },
        "answerKey": "2",
    },
    "numbered": {
        "sentence": "Which?",
        **{f"option{k}": t for t, k in zip(TEXTS, KEYS, strict=True)},
        "answer": 2.0,
    },
    "lettered": {"Question": " Which? ", **dict(zip("ABC", TEXTS, strict=True)), "D": None, "Answer": " b"},
    "list": {"question": "Which?", "options": TEXTS, "label": 1},
    "json-text": {"question": "Which?", "choices": json.dumps(TEXTS), "answer": "Wood"},
    "keyed": {"question": "Which?", "options": dict(zip("xyz", TEXTS, strict=True)), "answer": "y"},
}


def read(source, labels="required", columns=None, names=None):
    table, columns = read_table(source, "val"), columns or Columns()
    assert has_options(table, columns)
    task = option_task([table], columns, names)
    return task, read_rows(table, task, columns, labels=labels)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_prompt_and_answer(tmp_path, layout):
    frame = pd.DataFrame([LAYOUTS[layout]] * 2)
    frame.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "rows.parquet")
    for source in (frame, tmp_path / "rows.jsonl", tmp_path / "rows.parquet"):
        task, rows = read(source)
        assert (task.labels, rows.texts, list(rows.targets)) == (tuple("ABC"), [PROMPT] * 2, [1, 1])


def test_a_spreadsheets_file_with_fewer_options_in_some_rows(tmp_path):
    lines = ["Quiz;;;;", "question;A;B;C;answer", "Two and two?;3;4;NA;B", '"Say; is it?";0;None;;a']
    (tmp_path / "quiz.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    _, rows = read(tmp_path / "quiz.csv")
    assert rows.texts == ["Two and two?\nA. 3\nB. 4\nC. NA\nAnswer:", "Say; is it?\nA. 0\nB. None\nAnswer:"]
    assert list(rows.targets) == [1, 0]


def test_an_answers_text_matches_in_its_own_case_first():
    assert list(
        read([{"question": "Genotype?", "options": ["AA", "Aa", "aa"], "answer": "aa"}])[1].targets
    ) == [2]


def test_boolq_and_named_columns():
    _, rows = read([{"question": "is it", "passage": "It is.", "answer": flag} for flag in (True, False)])
    assert (rows.texts[0], list(rows.targets)) == ("It is.\nis it?\nA. no\nB. yes\nAnswer:", [1, 0])
    own = [{"q": "Why?", "story": "So.", "options": ["x", "y"], "gold": "B"}]
    _, rows = read(own, columns=Columns("q", "story", "gold"))
    assert (rows.texts, list(rows.targets)) == (["So.\nWhy?\nA. x\nB. y\nAnswer:"], [1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": "C"}, "the answer 'C'"),
        ({"answer": None}, "the answer ''"),
        ({"options": ["x"]}, "the question has 1 option"),
        ({"options": ["x", " ", "z"]}, "an option is blank"),
        ({"options": "x or y"}, "the options cannot be read"),
        ({"options": {"text": ["x", "y"], "label": ["A"]}}, "the options cannot be read"),
        ({"options": {"text": ["x", "y"], "label": ["A", "A"]}}, "two options have the same key"),
        ({"question": " "}, "the question is blank"),
    ],
)
def test_a_bad_row_is_named(change, message):
    good = {"question": "Which?", "options": ["x", "y"], "answer": "A"}
    with pytest.raises(InputError, match=f"row 2: {message}"):
        read([good, good | change])


def test_answers_are_optional_where_labels_are():
    hidden = [{"sentence": "_ won.", "option1": "Ann", "option2": "Bo", "answer": ""}]
    assert read(hidden, "optional")[1].targets is None
    assert read([hidden[0] | {"answer": "junk"}], "none")[1].targets is None
    assert not has_options(read_table([{"text": "fine", "label": "a"}], "val"))


@pytest.mark.parametrize(
    ("file", "count", "letters", "first"),
    [
        ("arc/ARC-Easy-validation.jsonl", 570, 5, 0),
        ("openbookqa/dev.jsonl", 500, 4, 0),
        ("winogrande/dev.jsonl", 1267, 2, 1),
        ("boolq/dev.jsonl", 3270, 2, 0),
    ],
)
def test_public_files(shared, file, count, letters, first):
    task, rows = read(shared / "data" / file)
    assert (len(rows), task.width, rows.targets[0]) == (count, letters, first)
