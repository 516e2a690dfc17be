import pytest

import calibrant
from calibrant.data.questions.judges import Question
from calibrant.models.qa.evidence import Asking
from calibrant.models.qa.opening import open_answerer
from tests.commands.answer import toys


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return toys.saved(tmp_path_factory.mktemp("extractive"))


@pytest.fixture(scope="session")
def labelled(folder):
    """The model is right just when its answer is short, which its own probability cannot know."""
    rows = toys.rows(130, each=2)
    answers = open_answerer(folder, Asking()).answer(
        [Question(row["question"], row["context"]) for row in rows]
    )
    for row, answer in zip(rows, answers, strict=True):
        row["answers"] = [answer.text if len(answer.text.split()) <= 2 else "something else"]
    return rows


@pytest.fixture(scope="session")
def fitted(folder, labelled, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    return calibrant.answer(folder, val=labelled, min_accuracy=0.8, out=out), out
