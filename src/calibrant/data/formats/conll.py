"""Named entities in CoNLL's layout: a word and its BIO tag on each line, and a blank line after a sentence."""

import re
from dataclasses import dataclass
from pathlib import Path

from calibrant.core.errors import InputError
from calibrant.data.cells import shown
from calibrant.data.formats.opening import TextFile


@dataclass(frozen=True)
class Tagged:
    words: list[str]
    tags: list[str]


def read_conll(path: Path) -> list[Tagged]:
    """The word is the first field of a line, and the tag is the last."""
    file, sentences = TextFile.at(path), [Tagged([], [])]
    for number, line in enumerate(file.lines(), 1):
        fields = re.split(r"[ \t]+", line.strip(" \t\r\n"))
        if not line.strip() or fields[0] == "-DOCSTART-":
            sentences.append(Tagged([], []))
        elif len(fields) > 1 and re.fullmatch(r"O|[BI]-[\w.$-]+", fields[-1]):
            sentences[-1].words.append(fields[0])
            sentences[-1].tags.append(fields[-1])
        else:
            raise InputError(
                f"{path}, line {number}: {shown(line.strip())} is not a word and a tag. Give a word, a tab and "
                "O, B-TYPE or I-TYPE on each line, and a blank line between sentences."
            )
    return [sentence for sentence in sentences if sentence.words]


def entities(tags: list[str]) -> set[tuple[int, int, str]]:
    """The first word, last word and type of each entity. An I tag after another type opens one too."""
    found: list[tuple[int, int, str]] = []
    for place, tag in enumerate(tags):
        if tag.startswith("I-") and found and found[-1][1:] == (place - 1, tag[2:]):
            found[-1] = (found[-1][0], place, tag[2:])
        elif tag != "O":
            found.append((place, place, tag[2:]))
    return set(found)
