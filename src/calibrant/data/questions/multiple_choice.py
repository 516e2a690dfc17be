"""Multiple-choice questions: ARC, OpenBookQA, WinoGrande and BoolQ as they are published, and plain tables."""

import json
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.core.columns import Columns
from calibrant.core.errors import InputError
from calibrant.core.prompt import prompt_of
from calibrant.core.task import MULTIPLE_CHOICE, Task, names_task
from calibrant.data.cells import as_text, counted, fold, is_blank, is_list, listed, mended, share, shown
from calibrant.data.columns import as_flag, named_columns
from calibrant.data.table import Table
from calibrant.data.targets.vocabulary import as_index

LETTERS = tuple(string.ascii_uppercase)
_QUESTIONS = ("question", "question_stem", "sentence", "prompt", "text")
_CONTEXTS = ("passage", "context")
_LISTS = ("choices", "options")
_ANSWERS = ("answerkey", "answer_key", "answer", "label")
_OPTION_COLUMN = re.compile(r"(?:option|choice)_?([a-z]|\d+)|([a-z])")
_NO_YES = {"no": "no", "yes": "yes"}


@dataclass(frozen=True)
class Questions:
    """`options` holds each row's options in order, under the keys by which the file knows them."""

    columns: Columns
    option_columns: list[str]
    texts: list[str]
    options: list[dict[str, str]]


def wants_options(task: str | None) -> bool:
    return task is not None and names_task(task, MULTIPLE_CHOICE)


def has_options(table: Table, columns: Columns | None = None) -> bool:
    """Whether the table is laid out as multiple-choice questions."""
    named = named_columns(table, columns or Columns())
    question = named.text or _first(table, _QUESTIONS) or _first_of_unnamed(table)
    return question is not None and _option_columns(table, question) is not None


def option_task(tables: Sequence[Table], columns: Columns, names: Sequence[str] | None) -> Task:
    """A letter for each option of the longest question in these tables, or `names` for letters.

    `columns` are the user's choices for the first table, and apply to the others where they can.
    """
    if names is not None:
        if len(names) < 2 or any(name.split() != [name] or name.endswith(".") for name in names):
            raise InputError(
                f"For multiple choice, --labels gives the options' letters, such as A to E, not {listed(names)}."
            )
        return Task("multiclass", tuple(names), options=True)
    first, *others = tables
    read = [find_questions(first, columns), *(find_questions(other, Columns(), columns) for other in others)]
    most = max(len(options) for questions in read for options in questions.options)
    return Task("multiclass", LETTERS[:most], options=True)


def find_questions(table: Table, columns: Columns, prefer: Columns | None = None) -> Questions:
    """The question is the text column, and the text pair column is a passage that goes before it."""
    columns, usual = named_columns(table, columns), prefer or Columns()
    question = columns.text or _first_of_unnamed(table) or _first(table, (_named(usual.text), *_QUESTIONS))
    if question is None or (names := _option_columns(table, question)) is None:
        raise InputError(
            f"{table.name} does not hold multiple-choice questions. {table.describe_columns()} It needs a column "
            "'question', and the options in columns 'A', 'B' and so on, or as a list in 'options'."
        )
    context = columns.text_pair or _first(table, (usual.text_pair, *_CONTEXTS))
    answer = columns.label or _unnamed_answers(table) or _first(table, (_named(usual.label), *_ANSWERS))
    passages = table.cells(context) if context else [None] * len(table)
    cells = [table.cells(name) for name in names]
    keys = names if table.header else LETTERS[: len(names)]
    texts, options = [], []
    for row, (stem, passage) in enumerate(zip(table.cells(question), passages, strict=True)):
        try:
            texts.append(_question(stem, passage, yes_or_no=not names))
            options.append(_options(keys, [column[row] for column in cells]) if names else _NO_YES)
        except InputError as error:
            raise InputError(f"{table.where(row)}: {error}") from None
    return Questions(Columns(question, context, answer), names, texts, options)


def prompts(table: Table, questions: Questions, letters: Sequence[str]) -> list[str]:
    texts = []
    for row, (text, options) in enumerate(zip(questions.texts, questions.options, strict=True)):
        if len(options) > len(letters):
            raise InputError(
                f"{table.where(row)} has {len(options)} options, but there are letters for only {len(letters)}: "
                f"{listed(letters)}. Fit again with --labels, naming a letter for each."
            )
        texts.append(mended(prompt_of(text, list(options.values()), letters)))
    return texts


def read_answers(
    table: Table, questions: Questions, letters: Sequence[str], *, required: bool
) -> np.ndarray | None:
    """The right options' indices. One reading must fit all rows: the file's keys, letters, or option texts."""
    column = questions.columns.label
    cells = [] if column is None else table.cells(column)
    if not required and all(map(is_blank, cells)):
        return None
    if column is None:
        raise InputError(
            f"{table.name} has no answers. {table.describe_columns()} Name theirs with --label-column."
        )
    given = [as_text(cell).strip() for cell in cells]
    if not questions.option_columns:
        given = [{0: "no", 1: "yes", None: key}[as_flag(key)] for key in given]
    readings = [
        [_index(answer, names(options)) for answer, options in zip(given, questions.options, strict=True)]
        for names in (list, lambda o: letters[: len(o)], lambda o: list(o.values()))
    ]
    best = max(readings, key=lambda indices: sum(index is not None for index in indices))
    if None in best:
        row = best.index(None)
        raise InputError(
            f"{table.where(row)}: the answer {shown(cells[row])} in column {column!r} is none of that row's "
            f"options, {listed(list(questions.options[row]))}. Give the option's key or its letter."
        )
    return np.array(best, dtype=np.int64)


def _index(answer: str, names: Sequence[str]) -> int | None:
    """The one name that is the answer as it is typed, or else in any case."""
    for form in (str.strip, _loose):
        if len(found := [index for index, name in enumerate(names) if form(name) == form(answer)]) == 1:
            return found[0]
    return None


def _loose(text: str) -> str:
    """A gap turns whole numbers into floats, so 2.0 is "2"."""
    return fold(text) if (index := as_index(text)) is None else str(index)


def _first(table: Table, names: Sequence[str | None]) -> str | None:
    return next((found for name in names if name and (found := table.find(name))), None)


def _named(column: str | None) -> str | None:
    """A position in a file with no header means nothing in one whose options are called 1, 2 and so on."""
    return None if column is None or column.isdigit() else column


def _unnamed_answers(table: Table) -> str | None:
    """MMLU has no header: the question comes first, then its options, and last the answer's letter."""
    if table.header or len(table.names) < 4:
        return None
    letters = LETTERS[: len(table.names) - 2]
    return (
        table.names[-1]
        if share(table.sample(table.names[-1]), lambda cell: as_text(cell).strip() in letters) > 0.5
        else None
    )


def _first_of_unnamed(table: Table) -> str | None:
    return table.names[0] if _unnamed_answers(table) else None


def _option_columns(table: Table, question: str) -> list[str] | None:
    """One column that holds all options, or one for each. Yes-or-no questions have none, and others None."""
    if isinstance(_parsed(table.frame[question].iloc[0]), Mapping):
        return [question]
    if column := _first(table, _LISTS):
        return [column]
    if _unnamed_answers(table):
        return table.names[table.names.index(question) + 1 : -1]
    keyed = {key: name for name in table.names if table.header and (key := _column_key(name))}
    for keys in ([letter.lower() for letter in LETTERS], map(str, range(27)), map(str, range(1, 27))):
        run = []
        for key in keys:
            if key not in keyed:
                break
            run.append(keyed[key])
        if len(run) > 1:
            return run
    answer = _first(table, _ANSWERS)
    answers = [] if answer is None else [cell for cell in table.sample(answer) if not is_blank(cell)]
    flags = sum(as_flag(cell) is not None for cell in answers)
    is_boolq = fold(question) == "question" and table.find("passage") and 2 * flags >= len(answers)
    return [] if is_boolq else None


def _column_key(name: str) -> str | None:
    match = _OPTION_COLUMN.fullmatch(fold(name))
    return None if match is None else match[1] or match[2]


def _parsed(cell: Any) -> Any:
    """A CSV file holds a list or an object as JSON text."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", '{"')):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            return cell
    return cell


def _question(stem: Any, passage: Any, *, yes_or_no: bool) -> str:
    nested = _parsed(stem)
    stem = nested.get("stem") if isinstance(nested, Mapping) else stem
    if is_blank(stem) or is_list(stem) or is_list(passage):
        raise InputError("the question is blank or not a text. Write one, or remove the row.")
    text = as_text(stem).strip()
    text += "?" * (yes_or_no and text[-1].isalnum())
    return text if is_blank(passage) else f"{as_text(passage).strip()}\n{text}"


def _options(names: Sequence[str], cells: Sequence[Any]) -> dict[str, str]:
    pairs = _listed(cells[0]) if len(names) == 1 else list(zip(map(_column_key, names), cells, strict=True))
    while pairs and is_blank(pairs[-1][1]):
        pairs.pop()
    options = {as_text(key): as_text(text) for key, text in pairs}
    if any(is_blank(text) or is_list(text) or isinstance(text, Mapping) for _, text in pairs):
        raise InputError("an option is blank or not a text. Only the last options may be left blank.")
    if len(options) < len(pairs):
        raise InputError("two options have the same key. Give each its own.")
    if not 2 <= len(options) <= len(LETTERS):
        raise InputError(f"the question has {counted(len(options), 'option')}. Give it 2 to {len(LETTERS)}.")
    return options


def _listed(cell: Any) -> list[tuple[Any, Any]]:
    """(key, text) pairs. A bare list is numbered from 0."""
    value = _parsed(cell)
    if isinstance(value, Mapping) and "stem" in value:
        value = value.get("choices")
    if isinstance(value, Mapping) and not is_list(value.get("text")):
        return list(value.items())
    if isinstance(value, Mapping):
        keys = value.get("label", range(len(value["text"])))
        if (is_list(keys) or isinstance(keys, range)) and len(keys) == len(value["text"]):
            return list(zip(keys, value["text"], strict=True))
    elif is_list(value):
        return [
            (item.get("label", index), item.get("text")) if isinstance(item, Mapping) else (index, item)
            for index, item in enumerate(value)
        ]
    raise InputError(f'the options cannot be read from {shown(cell)}. Give a list, as in ["red", "green"].')
