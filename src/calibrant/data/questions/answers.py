"""Questions from SQuAD's nested JSON, TruthfulQA's CSV, or any table with a column of questions."""

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from calibrant.core.columns import Columns
from calibrant.core.errors import InputError
from calibrant.data.cells import as_name, as_text, fold, is_blank, is_list, mended, shown
from calibrant.data.questions.judges import Question
from calibrant.data.rows import Rows
from calibrant.data.table import Table

_QUESTION = ("question", "questions", "query", "prompt")
_CONTEXT = ("context", "passage", "paragraph", "document")
_ANSWERS = (
    "answers",
    "correct_answers",
    "references",
    "answer",
    "correct_answer",
    "best_answer",
    "reference",
)
_WRONG = ("incorrect_answers", "wrong_answers")
_SEPARATORS = {"correct_answers": ";", "incorrect_answers": ";", "wrong_answers": ";"}  # as in TruthfulQA
_SEPARATORS |= {"answers": "|", "references": "|"}


def read_questions(
    table: Table, named: Columns, fitted: Columns | None, labels: Literal["required", "optional", "none"]
) -> tuple[Rows, list[Question]]:
    """The text is the question, its pair the passage, and the label the right answers.

    A column that is not `named` is sought under its `fitted` name.
    """
    usual, flags = (
        fitted or Columns(),
        ("--text-column", "--text-pair-column") if fitted else ("--question-column", "--context-column"),
    )
    if not table.header and labels == "none":  # pairs of a question and its passage
        usual = Columns("1", "2")
    question = _question_column(table, named.text or table.find(usual.text or ""), flags[0])
    contexts = (usual.text_pair or "", *_CONTEXT) if usual.text_pair or not fitted else ()
    context = _column(table, named.text_pair, contexts, flags[1])
    if context is None and fitted and fitted.text_pair is not None:
        raise InputError(
            f"The predictor was fitted on questions with passages, but {table.name} has none. "
            f"{table.describe_columns()} Add a column named {fitted.text_pair!r}."
        )
    questions = _questions(table, question, context)
    right, wrong = (None, None) if labels == "none" else answer_columns(table, named, fitted)
    if right is not None and labels == "optional" and all(map(is_blank, table.cells(right))):
        right = None
    if right is None and labels == "required":
        raise InputError(
            f"No column of answers was found in {table.name}. {table.describe_columns()} "
            f"Name one with {'--label-column' if fitted else '--answer-column'}."
        )
    if right is not None:
        answers = _references(table, right, required=True)
        others = _references(table, wrong, required=False) if wrong else [()] * len(table)
        questions = [
            replace(one, answers=good, wrong_answers=bad)
            for one, good, bad in zip(questions, answers, others, strict=True)
        ]
    group = _column(table, named.group, (), "--group-column")
    found = {"question": question, "context": context, "answer": right, "group": group}
    rows = Rows(
        texts=[one.text for one in questions],
        groups=[as_name(cell) for cell in table.cells(group)] if group else None,
        columns=Columns(
            question, context if fitted or any(one.context for one in questions) else None, right, group
        ),
        note=table.note({role: [name] for role, name in found.items()}),
        warnings=tuple(table.warnings),
    )
    return rows, questions


def answer_columns(table: Table, named: Columns, fitted: Columns | None) -> tuple[str | None, str | None]:
    """Those of the right answers and of any wrong ones."""
    flag, usual = ("--label-column", fitted.label or "") if fitted else ("--answer-column", "")
    return _column(table, named.label, (usual, *_ANSWERS), flag), _column(table, None, _WRONG, "")


def _column(table: Table, named: str | None, usual: Sequence[str], flag: str) -> str | None:
    if named is not None:
        return table.require(str(named), flag)
    return next(filter(None, map(table.find, filter(None, usual))), None)


def _question_column(table: Table, named: str | None, flag: str) -> str:
    column = _column(table, named, _QUESTION, flag)
    if column is None and len(table.names) > 1:
        raise InputError(
            f"No column of questions was found in {table.name}. {table.describe_columns()} "
            f"Name it 'question', or give its name with {flag}."
        )
    return column or table.names[0]


def _questions(table: Table, question: str, context: str | None) -> list[Question]:
    asked = _texts(table, question)
    for row in (row for row, text in enumerate(asked) if not text):
        raise InputError(f"{table.where(row)}: the question is blank. Fill it in, or remove the row.")
    passages = _texts(table, context) if context else [""] * len(table)
    return [Question(*pair) for pair in zip(asked, passages, strict=True)]


def _texts(table: Table, column: str) -> list[str]:
    cells = table.cells(column)
    for row in (row for row, cell in enumerate(cells) if is_list(cell) or isinstance(cell, Mapping)):
        raise InputError(f"{table.where(row)}: column {column!r} holds {shown(cells[row])}. Give one text.")
    return [mended(as_text(cell).strip()) for cell in cells]


def _references(table: Table, column: str, *, required: bool) -> list[tuple[str, ...]]:
    """A blank cell is a missing label. Only an empty list says that a question has no answer."""
    separator, rows = _SEPARATORS.get(fold(column)), []
    for row, cell in enumerate(table.cells(column)):
        texts = None if required and is_blank(cell) else _listed(_parsed(cell, separator))
        if texts is None:
            raise InputError(
                f"{table.where(row)}: column {column!r} holds {shown(cell)}. Give an answer, a list of "
                'answers such as ["Paris", "the capital"], or [] if the question has no answer.'
            )
        rows.append(tuple(dict.fromkeys(text.strip() for text in texts if text.strip())))
    return rows


def _parsed(cell: Any, separator: str | None) -> Any:
    """A list that was written into a text cell, as JSON, as Python prints it, or with a separator."""
    if not isinstance(cell, str):
        return cell
    if cell.lstrip().startswith(("[", '{"text"', "{'text'")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(cell.strip())
        if cell.lstrip().startswith("{"):
            return {}
    return cell.split(separator) if separator else cell


def _listed(value: Any) -> list[str] | None:
    """The texts in a value, in a list of them, or under "text" as SQuAD has them. None if there are none."""
    if isinstance(value, Mapping):
        return _listed(value["text"]) if "text" in value else None
    if not is_list(value):
        return [as_name(value)]
    parts = [_listed(item) for item in value]
    return None if None in parts else [text for part in parts for text in part or ()]


def flattened(table: Table) -> Table:
    """SQuAD's articles as one row a question. Any other table is left as it is."""
    if "paragraphs" not in table.names or table.find("question"):
        return table
    rows, articles = [], []
    for at, article in enumerate(table.frame.to_dict("records")):
        try:
            found = [
                {
                    "id": asked.get("id"),
                    "title": article.get("title"),
                    "context": paragraph["context"],
                    "question": asked["question"],
                    "answers": [] if asked.get("is_impossible") else _listed(asked.get("answers")),
                }
                for paragraph in article["paragraphs"]
                for asked in paragraph["qas"]
            ]
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{table.where(at)} is not a SQuAD article. Each of its paragraphs needs a 'context' and a "
                "list 'qas', whose items each have a 'question'."
            ) from error
        rows += [row | {"answers": None} if row["answers"] == [""] else row for row in found]
        articles += [at] * len(found)
    if not rows:
        raise InputError(f"{table.name} holds no questions. Give a file with at least one.")
    origins = tuple(replace(origin, unit="question") for origin in table.origins)
    parts = table.parts[articles]
    numbers = pd.Series(parts).groupby(parts).cumcount().to_numpy(np.int64) + 1
    return Table(table.name, pd.DataFrame(rows, dtype=object), origins, parts, numbers)
