"""Texts with their labelled entities, and how the labels' types answer to the model's."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.data import Columns, Rows, Table, read_rows
from calibrant.data.cells import as_number, fold, is_blank, is_list, listed, shown
from calibrant.data.formats import conll
from calibrant.data.formats.objects import load_json
from calibrant.models.inputs import TextInputs
from calibrant.sources.entities.words import trimmed
from calibrant.sources.rows import Labels, Split

TASK = Task("binary", ("wrong", "right"), judged="entities")
_COLUMNS = ("entities", "spans", "ents", "ner_tags", "tags", "ner", "labels", "label", "annotations")
_KEYS = (
    ("start", "start_offset", "start_char", "begin"),
    ("end", "end_offset", "end_char"),
    ("label", "type", "entity_group", "tag", "labels", "entity"),
)
_FORM = 'Give a list such as [{"start": 0, "end": 5, "label": "PER"}], or [] for a text with no entity.'

TypeMap = Mapping[str, Sequence[str]]
"""For each type in the files, the model's types that are right for it."""


class Span(NamedTuple):
    start: int
    end: int
    label: str


@dataclass(frozen=True)
class Texts(Split):
    """Its rows' targets are each text's spans. Right or wrong comes with the pass."""

    inputs: TextInputs
    made_up: bool = False

    @property
    def targets(self) -> Tensor | None:
        return None

    @property
    def sought(self) -> np.ndarray | None:
        return None if self.rows.targets is None else np.array([len(spans) for spans in self.rows.targets])

    @property
    def strata(self) -> np.ndarray:
        assert self.sought is not None
        return self.sought.clip(max=3)


def with_text(table: Table) -> Table:
    """Rows that hold only lists of words get a `text`, to which the spans then refer."""
    if table.find("text") is not None or (column := _word_column(table)) is None:
        return table
    texts = [" ".join(map(str, cell)) if is_list(cell) else cell for cell in table.cells(column)]
    return replace(table, frame=table.frame.assign(text=texts))


def _word_column(table: Table) -> str | None:
    found = filter(None, map(table.find, ("tokens", "words")))
    return next((name for name in found if not len(table) or any(map(is_list, table.sample(name)))), None)


def span_column(table: Table, columns: Columns, usual: Columns | None) -> str | None:
    if columns.label is not None:
        return table.require(columns.label, "--label-column")
    names = [usual.label if usual else None, *_COLUMNS]
    return next(filter(None, (table.find(name) for name in names if name)), None)


def read_texts(table: Table, labels: Labels, columns: Columns, usual: Columns | None) -> Rows:
    if columns.text_pair is not None:
        raise InputError("A tagger reads one text at a time. Leave --text-pair-column out.")
    column = None if labels == "none" else span_column(table, columns, usual)
    if column is None and labels == "required":
        raise InputError(
            f"{table.name} has no column of entities. {table.describe_columns()} Name it with --label-column, or "
            "give a CoNLL file."
        )
    others = table if column is None else replace(table, frame=table.frame.drop(columns=column))
    # With no labels it would forget the groups, so they are its own columns' as well as the preferred ones.
    group = (
        None if labels == "none" or columns.group is None else table.require(columns.group, "--group-column")
    )
    prefer = replace(usual or Columns(), text_pair=None, group=group or (usual or Columns()).group)
    rows = read_rows(others, TASK, columns, labels="none", prefer=prefer)
    if column is None or (labels == "optional" and all(map(_is_unlabelled, table.cells(column)))):
        return rows
    assert rows.texts is not None
    targets = np.empty(len(table), dtype=object)
    words = table.cells(name) if (name := _word_column(table)) else [None] * len(table)
    for row, (cell, text) in enumerate(zip(table.cells(column), rows.texts, strict=True)):
        try:
            targets[row] = _spans(cell, text, words[row], table.origins[0].class_names.get(column, ()))
        except InputError as error:
            raise InputError(f"{table.where(row)}: column {column!r} {error}") from None
    chosen = replace(rows.columns, label=column)
    note = table.note({"text": [chosen.text], "entities": [column], "group": [chosen.group]})
    warnings = (*rows.warnings, *_cut_words(table.name, rows.texts, targets))
    return replace(rows, targets=targets, columns=chosen, note=note, warnings=warnings)


def _is_unlabelled(cell: Any) -> bool:
    return not is_list(cell) and is_blank(cell)


def _spans(cell: Any, text: str, words: Any, classes: Sequence[str]) -> tuple[Span, ...]:
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise InputError(f"holds {shown(cell)}, which is not valid JSON. {_FORM}") from None
    if not is_list(cell):
        raise InputError(f"{'is blank' if is_blank(cell) else f'holds {shown(cell)}'}. {_FORM}")
    if len(cell) and all(isinstance(item, str | Integral) for item in cell):
        cell = _from_tags(list(cell), text, words, classes)
    return tuple(sorted({_span(item, text) for item in cell}))


def _from_tags(tags: list[Any], text: str, words: Any, classes: Sequence[str]) -> list[dict[str, Any]]:
    words = list(map(str, words)) if is_list(words) else text.split()
    tags = [classes[int(tag)] if tag in range(len(classes)) else tag for tag in tags]
    if not all(isinstance(tag, str) for tag in tags):
        raise InputError("holds tags as numbers, which have no names here. Write them as O, B-PER and so on.")
    if len(words) != len(tags):
        raise InputError(f"has {len(tags):,} tags for {len(words):,} words. Give one tag for each word.")
    starts, ends, end = {}, {}, 0
    for index, word in enumerate(words):
        if (start := text.find(word, end)) < 0:
            raise InputError(
                f"tags the word {shown(word)}, which the text lacks. Leave the column of texts out."
            )
        starts[index], ends[index] = start, (end := start + len(word))
    return [{"start": starts[a], "end": ends[b], "label": kind} for a, b, kind in conll.entities(tags)]


def _span(item: Any, text: str) -> Span:
    parts: list[Any] = list(item) if is_list(item) else []
    if isinstance(item, Mapping):
        parts = [next((item[key] for key in keys if item.get(key) is not None), None) for keys in _KEYS]
    first, stop, label = parts if len(parts) == 3 else list[Any]([None] * 3)
    label = label[0] if is_list(label) and len(label) == 1 else label
    start, end = as_number(first), as_number(stop)
    if start is None or end is None or start % 1 or end % 1 or not (isinstance(label, str) and label.strip()):
        raise InputError(f"holds {shown(item)}, which is not a span. {_FORM}")
    start, end = int(start), int(end)
    if not (0 <= start < end <= len(text) and text[start:end].strip()):
        raise InputError(
            f"has a span from {start} to {end}, which holds none of the text, or runs past its {len(text):,} "
            "characters. Count characters from 0, so that text[start:end] is the entity."
        )
    quoted = item.get("text") if isinstance(item, Mapping) else None
    if isinstance(quoted, str) and quoted.strip() != text[start:end].strip():
        raise InputError(
            f"has {shown(quoted)} from {start} to {end}, where the text has {shown(text[start:end])}. Count "
            "characters from 0, so that text[start:end] is the entity."
        )
    return Span(*trimmed(text, start, end), label.strip())


def _cut_words(name: str, texts: Sequence[str], targets: np.ndarray) -> list[str]:
    """Offsets that count words, or whose ends are inclusive, cut most words in two."""
    edges = [text[s.end - 1 : s.end + 1] for text, spans in zip(texts, targets, strict=True) for s in spans]
    cut = sum(len(edge) == 2 and edge.isascii() and edge.isalpha() for edge in edges)
    warning = (
        f"In {name}, {cut:,} of {len(edges):,} entities end inside a word, where the model's never do. Check that "
        "text[start:end] is the entity."
    )
    return [warning] * (4 * cut > len(edges))


def read_type_map(source: str | os.PathLike[str] | Mapping[str, Any], types: Sequence[str]) -> TypeMap:
    origin = "The label map" if isinstance(source, Mapping) else str(source)
    given = source if isinstance(source, Mapping) else load_json(Path(source).expanduser())
    form = f'It gives each type in the files a list of the model\'s, as in {{"person": ["{types[0]}"]}}.'
    if not (isinstance(given, Mapping) and all(isinstance(v, str | list | tuple) for v in given.values())):
        raise InputError(f"{origin} is not a map of types. {form}")
    known, found = {fold(kind): kind for kind in types}, {}
    for label, value in given.items():
        names = [value] if isinstance(value, str) else list(map(str, value))
        for name in (name for name in names if fold(name) not in known):
            raise InputError(
                f"{origin} names {name!r}, but the model's types are {listed(types, 20)}. {form}"
            )
        found[fold(str(label))] = tuple(known[fold(name)] for name in names)
    return found


def check_types(table: Table, targets: np.ndarray, accepted: TypeMap, types: Sequence[str]) -> None:
    unknown = [
        (row, s.label) for row, spans in enumerate(targets) for s in spans if fold(s.label) not in accepted
    ]
    if unknown:
        (row, first), labels = unknown[0], sorted({label for _, label in unknown})
        raise InputError(
            f"{table.where(row)}: the model has no type {first!r}. Its types are {listed(types, 20)}. Give "
            f"--label-map a JSON file that lists them for {listed(labels, 20)}, as in "
            f"{json.dumps({first: [types[0]]})}. Write [] for a type that the model does not look for."
        )


def absent_types(targets: np.ndarray, accepted: TypeMap, types: Sequence[str]) -> list[str]:
    present = {kind for spans in targets for span in spans for kind in accepted[fold(span.label)]}
    absent = [kind for kind in types if kind not in present]
    warning = (
        f"No entity in val has the type {listed(absent)}, so all that the model finds of it count as wrong. If the "
        "files have another name for it, give that in --label-map."
    )
    return [warning] * bool(absent)
