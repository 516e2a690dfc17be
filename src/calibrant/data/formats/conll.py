"""Named entities in CoNLL's layout: a word and its tag on each line, and a blank line after a sentence."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from calibrant.core.errors import InputError
from calibrant.data.cells import shown
from calibrant.data.formats.delimited import read_delimited
from calibrant.data.formats.opening import TextFile, format_suffix
from calibrant.data.table import Origin, Table, chunk_records

_TAG = re.compile(r"O|[BIESLU]-[\w.$/-]+")
_SUFFIXES = (".conll", ".bio", ".iob", ".iob2")
_SNIFFED_LINES = 50


@dataclass(frozen=True)
class Tagged:
    words: list[str]
    tags: list[str]


def read_conll(path: Path) -> list[Tagged]:
    """The word is the first field of a line, and the tag is the last."""
    return [sentence for _, sentence in _sentences(TextFile.at(path), path)]


def _fields(line: str) -> list[str]:
    return re.split(r"[ \t]+", line.strip(" \t\r\n"))


def _is_tagged(fields: list[str]) -> bool:
    return len(fields) > 1 and bool(_TAG.fullmatch(fields[-1]))


def _sentences(file: TextFile, path: Path) -> Iterator[tuple[int, Tagged]]:
    """Each with the number of its first line. Comments, as in "# id = 1", may come before it."""
    first, sentence = 0, Tagged([], [])
    for number, line in enumerate(file.lines(), 1):
        fields = _fields(line)
        if not line.strip() or fields[0] == "-DOCSTART-":
            if sentence.words:
                yield first, sentence
            sentence = Tagged([], [])
        elif _is_tagged(fields):
            first = first if sentence.words else number
            sentence.words.append(fields[0])
            sentence.tags.append(fields[-1])
        elif sentence.words or not line.startswith("# "):
            raise InputError(
                f"{path}, line {number}: {shown(line.strip())} is not a word and a tag. Give a word, a tab and "
                "O, B-TYPE or I-TYPE on each line, and a blank line between sentences."
            )
    if sentence.words:
        yield first, sentence


def read_conll_or_delimited(path: Path, chunk_rows: int) -> Iterator[Table]:
    """The content decides, since CoNLL files have any extension. A sentence is a row of `text` and `entities`."""
    file = TextFile.at(path)
    head = list(islice((_fields(line) for line in file.lines() if line.strip()), _SNIFFED_LINES))
    if format_suffix(path) not in _SUFFIXES and 2 * sum(map(_is_tagged, head)) <= len(head):
        return read_delimited(path, chunk_rows)
    rows = ((line, [" ".join(one.words), spans(one.words, one.tags)]) for line, one in _sentences(file, path))
    origin = Origin(str(path), f"CoNLL, {file.encoding.name}", "line")
    return chunk_records(origin, ["text", "entities"], rows, chunk_rows)


def parse_tag(tag: str) -> tuple[str, str]:
    """Its place, one of BIOES, and its type. A bare type goes on with the entity before it."""
    if tag == "O":
        return "O", ""
    if tag[:1] in tuple("BIESLU") and tag[1:2] == "-":
        return {"L": "E", "U": "S"}.get(tag[0], tag[0]), tag[2:]
    return "I", tag


def entities(tags: Sequence[str]) -> set[tuple[int, int, str]]:
    """The first word, last word and type of each entity. An I tag after another type opens one too."""
    found: list[tuple[int, int, str]] = []
    going = None
    for index, (place, kind) in enumerate(map(parse_tag, tags)):
        if place in "IE" and kind == going:
            found[-1] = (found[-1][0], index, kind)
        elif place != "O":
            found.append((index, index, kind))
        going = kind if place in "BI" else None
    return set(found)


def spans(words: Sequence[str], tags: Sequence[str]) -> list[dict[str, Any]]:
    """The entities by their characters in the words joined with spaces."""
    starts = list(accumulate((len(word) + 1 for word in words), initial=0))
    return [
        {"start": starts[first], "end": starts[last + 1] - 1, "label": kind}
        for first, last, kind in sorted(entities(tags))
    ]
