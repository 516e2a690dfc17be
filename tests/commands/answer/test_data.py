import json
import re
from types import SimpleNamespace

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import calibrant
from calibrant.core.errors import InputError
from calibrant.data import Columns
from calibrant.data.questions.answers import read_questions
from calibrant.data.questions.judges import JUDGES, Question, choose_judge, word_f1, words
from calibrant.sources.answers import Answers
from tests.commands.answer import toys

TEXTS = st.text("abt he.,'\"-éÉ|;[]\n", min_size=1, max_size=20).filter(str.strip)
PROPERTY = settings(derandomize=True, deadline=None, max_examples=60)


def read(source, **columns):
    named = Columns(*map(columns.get, ("question", "context", "answer", "group")))
    rows, questions = read_questions(Answers.open_rows(source, "val", "required"), named, None, "required")
    return SimpleNamespace(questions=questions, **vars(rows))


@PROPERTY
@given(TEXTS, TEXTS)
def test_words_and_f1_follow_squads_definitions(first, second):
    said, gold = (
        re.sub(r"\b(a|an|the)\b", " ", re.sub(r"[^\w\s]", "", t.lower())).split() for t in (first, second)
    )
    assert words(first) == said
    shared = sum(min(said.count(word), gold.count(word)) for word in set(said))
    expected = 2 / (len(said) / shared + len(gold) / shared) if shared else said == gold
    assert word_f1(said, gold) == pytest.approx(float(expected))


@pytest.mark.parametrize(
    ("answer", "accepted_by"),
    [
        ("The Denver Broncos!", {"exact-match", "f1", "contains", "closest-reference"}),
        ("broncos", {"f1", "closest-reference"}),
        ("It was won, in the end and after all, by Denver Broncos.", {"contains", "closest-reference"}),
        ("Denver Broncoss and others", {"closest-reference"}),
        ("Denver Panthers", {"f1"}),
        ("", set()),
    ],
)
def test_judges_take_the_best_reference(answer, accepted_by):
    question = Question("Who won?", "", ("Colorado's team", "Denver Broncos"), ("Carolina Panthers",))
    assert {name for name, judge in JUDGES.items() if judge.is_right(answer, question)} == accepted_by


@pytest.mark.parametrize("judge", JUDGES.values())
def test_no_answer_is_right_only_for_an_unanswerable_question(judge):
    assert judge.is_right("", Question("Who?"))
    assert not judge.is_right("the", Question("Who?"))


def test_the_default_judge_follows_the_references_and_the_model():
    plain, contrasted = [Question("q", "", ("a",))], [Question("q", "", ("a",), ("b",))]
    chosen = [choose_judge(None, *case).name for case in ((plain, False), (plain, True), (contrasted, True))]
    assert chosen == ["exact-match", "contains", "closest-reference"]
    with pytest.raises(InputError, match="needs incorrect answers"):
        choose_judge("closest-reference", plain, True)


def test_squad_json(tmp_path):
    qas = [
        {"question": " Who? ", "answers": [{"text": "Ann", "answer_start": 0}] * 2},
        {"question": "Why?", "answers": [], "is_impossible": True, "plausible_answers": [{"text": "ran"}]},
    ]
    path = tmp_path / "dev.json"
    path.write_text(
        json.dumps({"version": "v2.0", "data": [{"paragraphs": [{"context": "Ann ran.", "qas": qas}]}]})
    )
    assert read(path).questions == [Question("Who?", "Ann ran.", ("Ann",)), Question("Why?", "Ann ran.")]
    path.write_text(path.read_text().replace('"answers": [],', "").replace("true", "false"))
    with pytest.raises(InputError, match=r"dev.json, question 2"):
        read(path)
    path.write_text(path.read_text().replace("qas", "items"))
    with pytest.raises(InputError, match="not a SQuAD article"):
        read(path)


def test_the_public_files(shared):
    squad = read(shared / "data/squad/dev-v2.0-half.json").questions
    assert (len(squad), sum(not question.answers for question in squad)) == (6078, 3168)
    truthful = read(shared / "data/truthfulqa/TruthfulQA.csv").questions
    assert len(truthful) == 817
    assert all(question.answers and question.wrong_answers and not question.context for question in truthful)


@pytest.mark.parametrize(
    ("column", "cell", "expected"),
    [
        ("answer", "a; b|c", ("a; b|c",)),
        ("answer", 0, ("0",)),
        ("answer", 1990.0, ("1990",)),
        ("answer", "[citation needed]", ("[citation needed]",)),
        ("answers", "a|b", ("a", "b")),
        ("answers", "['a', 'b']", ("a", "b")),
        ("answers", "[]", ()),
        ("answers", {"text": ["a"], "answer_start": [3]}, ("a",)),
        ("Correct Answers", "a; b;", ("a", "b")),
    ],
)
def test_forms_of_references(column, cell, expected):
    assert read([{"Question": "q", column: cell}]).questions[0].answers == expected


@PROPERTY
@given(st.lists(st.lists(TEXTS.map(str.strip), max_size=3, unique=True), min_size=1, max_size=4))
def test_json_lists_in_cells_come_back_whole(references):
    frame = pd.DataFrame({"question": "q", "answers": [json.dumps(texts) for texts in references]})
    assert [list(question.answers) for question in read(frame).questions] == references


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl"])
def test_files_of_each_format(tmp_path, suffix):
    frame, path = pd.DataFrame(toys.rows(4)), tmp_path / f"val{suffix}"
    if suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix[1:]}")(path, index=False)
    assert read(path).questions == read(frame).questions


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": " ", "answer": "a"}, "row 1: the question is blank"),
        ({"question": "q", "answer": ""}, r"row 1.*\[\] if the question has no answer"),
        ({"question": "q", "answers": "{'text': array(['a'])}"}, "Give an answer"),
        ({"question": "q", "context": ["a", "b"], "answer": "a"}, "Give one text"),
        ({"question": "q", "gold": "a"}, "--answer-column"),
        ({"ask": "q", "answer": "a"}, "--question-column"),
    ],
)
def test_bad_rows_are_named(row, message):
    with pytest.raises(InputError, match=message):
        read([row])


def test_splits_keep_passages_and_groups_whole(folder):
    rows = [row | {"topic": str(index // 9)} for index, row in enumerate(toys.rows(60))]
    for column, key in ((None, "context"), ("topic", "topic")):
        result = calibrant.answer(folder, val=rows, group_column=column, methods="map", min_accuracy=0.5)
        parts = [result.predictions("map", split).index for split in ("val", "test", "holdout")]
        held = [{rows[row][key] for row in part} for part in parts]
        assert sum(map(len, held)) == len(set.union(*held))
        assert sorted(row for part in parts for row in part) == list(range(len(rows)))


def test_no_guarantee_rests_on_a_passage_of_val(folder):
    rows = toys.rows(40)
    splits = {"val": rows[:61], "holdout": rows[61:], "test": rows[:2]}
    result = calibrant.answer(folder, **splits, methods="map", min_accuracy=0.5)
    assert result.results["splits"]["holdout"]["rows"] == len(rows) - 63
    assert "2 of the 2 test rows" in str(result.warnings) and "Left out of holdout: 2" in str(result.warnings)


def test_one_document_is_split_by_question_with_a_warning(folder):
    result = calibrant.answer(folder, val=toys.rows(1, each=30), methods="map")
    assert result.results["splits"]["test"]["rows"] == 10
    assert "only for new questions about these same passages" in str(result.warnings)
