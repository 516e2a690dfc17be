"""A few draws of the simulations in benchmarks/promises/guarantees.py."""

import pytest

from benchmarks.promises import decisions, errors, scores
from benchmarks.promises.cases import Case, run

CASES = {case.name: case for module in (decisions, errors, scores) for case in module.CASES}


@pytest.mark.parametrize(
    ("name", "draws"),
    [
        ("compare: copies, most of wrong rows", 20),
        ("compare: five common inputs, one wrong", 20),
        ("--scores: each row 10 times", 15),
        ("--scores: distinct rows that tie", 5),
        ("detector: groups", 15),
        ("audit tempering: five common inputs", 20),
        ("metrics: 100 rows, 98% right", 30),
        ("metrics: 200 rows, 20 classes, some rare", 20),
        ("metrics: 8 groups of about 30", 30),
        ("answer: 60 questions", 30),
        ("audit bias: 4 subjects", 60),
        ("audit errors: 45 random labels in 1,500 rows", 8),
    ],
)
def test_the_promise_holds(name, draws):
    found = run(CASES[name], draws)
    assert found and [tally for tally in found if not tally.passed] == []


def test_a_promise_that_misses_too_often_fails():
    def draw(seed):
        return {"5%": seed % 20 == 0, "12.5%": seed % 8 == 0, "share": 0.06 + seed % 2 / 100}

    assert [tally.passed for tally in run(Case("", draw))] == [True, False, False]
