"""Match cells to label names and indices."""

import difflib
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from calibrant.core.errors import InputError
from calibrant.data.cells import as_number, as_text, fold, is_list, listed, shown
from calibrant.data.formats.objects import load_json
from calibrant.data.formats.opening import TextFile, format_suffix

IGNORED = (-1, -100, -999, -9999, 255)
"""What training code writes for a row that has no label."""
TRUTH = {"false": 0, "true": 1, "no": 0, "yes": 1}
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,;|'"][^,;|]*)""")


def as_index(token: str) -> int | None:
    """The whole number in "3", "3.0" or "LABEL_3"."""
    number = as_number(fold(token).removeprefix("label_"))
    return int(number) if number is not None and number.is_integer() else None


def _key(token: str) -> str | float:
    number = as_number(token)
    return fold(token) if number is None or number != number else number


def _numbers_in(labels: Sequence[str]) -> list[float]:
    """The number in each name, where they differ in little else, as "1 star" and "2 stars" do."""
    parts = [re.fullmatch(r"(\D*?)((?<![^ _])-?\d+|\d+)(\D*?)s?", label.strip().lower()) for label in labels]
    found = [part for part in parts if part is not None]
    alike = len(found) == len(labels) > 1 and len({(part[1], part[3]) for part in found}) == 1
    numbers = [float(part[2]) for part in found]
    return numbers if alike and len(set(numbers)) == len(labels) else []


class Vocabulary:
    """A task's label names. A name matches in any case, unless only case tells two labels apart.

    Names such as "1 star" also match their numbers.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = tuple(labels)
        self._exact = {label: index for index, label in enumerate(labels)}

    @cached_property
    def _folded(self) -> dict[str | float, int]:
        uses = Counter(map(_key, self.labels))
        folded = {_key(label): i for i, label in enumerate(self.labels) if uses[_key(label)] == 1}
        return folded | {number: i for i, number in enumerate(_numbers_in(self.labels))}

    def by_name(self, token: str) -> int | None:
        return self._exact[token] if token in self._exact else self._folded.get(_key(token))

    def by_index(self, token: str) -> int | None:
        index = as_index(token)
        return index if index is not None and 0 <= index < len(self.labels) else None

    def by_truth(self, token: str) -> int | None:
        """With two labels, true and yes mean the second, unless the labels are such words themselves."""
        if len(self.labels) != 2 or fold(token) not in TRUTH:
            return None
        return TRUTH[fold(token)] ^ (TRUTH.get(fold(self.labels[0])) == 1)

    def lookup(self, token: str) -> int | None:
        found = (way(token) for way in (self.by_name, self.by_index, self.by_truth))
        return next((index for index in found if index is not None), None)

    def split(self, cell: Any) -> tuple[str, ...] | None:
        """The labels in a cell, as typed: None if it is blank, and () for an empty list."""
        if is_list(cell):
            return tuple(as_text(item).strip() for item in cell)
        text = as_text(cell).strip()
        if not text or self.by_name(text) is not None:
            return (text,) if text else None
        if text[0] + text[-1] in ("[]", "()", "{}"):
            with suppress(ValueError, RecursionError):
                if isinstance(parsed := json.loads(text), list):
                    return self.split(parsed)
            pieces = ["".join(groups).strip() for groups in _LIST_ITEM.findall(text[1:-1])]
        else:  # The first separator that occurs is the one, so that names may hold commas.
            separator = next((mark for mark in "|;" if mark in text), ",")
            pieces = [piece.strip() for piece in text.split(separator) if piece.strip()] or [text]
        if len(pieces) == 1 and self.lookup(pieces[0]) is None:
            spaced = pieces[0].split()
            if all(self.lookup(word) is not None for word in spaced):
                return tuple(spaced)
        return tuple(pieces)

    def resolve(
        self, tokens: Collection[str], first: int | None = None
    ) -> tuple[dict[str, int | None], str | None]:
        """Each distinct value of one column as a label index, and a doubt to warn about.

        Numbers count from `first` if they all can. Otherwise, where names are numbers, such as stars from 1
        to 5, names win unless only indices fit every value.
        """
        if first is not None and None not in (counted := self._counted(tokens, first)).values():
            return counted, None
        names, indices = {token: self.by_name(token) for token in tokens}, self._counted(tokens, 0)
        count, all_indices = len(self.labels), None not in indices.values()
        numbers = {as_index(token) for token in tokens}
        if None not in names.values():
            if all_indices and names != indices and any(self.by_name(str(i)) is None for i in range(count)):
                return names, "could be label names or indices from 0, and were read as names"
            return names, None
        if any(isinstance(key, float) for key in self._folded):
            if all_indices:
                return indices, "are not all label names, so they were read as indices from 0"
            if any(self.by_name(str(i)) != i for i in range(count)):
                return names, None
        if count == 2 and numbers == {-1, 1}:
            return {token: self.by_truth("yes" if as_index(token) == 1 else "no") for token in tokens}, None
        if count == 3 and numbers == {-1, 0, 1} and first is None:
            return self._counted(tokens, -1), None
        if count in numbers and len(numbers) >= min(count, 3) and numbers <= set(range(1, count + 1)):
            return self._counted(tokens, 1), None
        if count > 2 and numbers == set(range(1, count)):
            return (
                indices,
                "never include 0, and were read as indices from 0; check that they do not count from 1",
            )
        return {token: self.lookup(token) for token in tokens}, None

    def in_order(self, first: int) -> list[int]:
        """The labels that the numbers from `first` stand for. −1, 0 and 1 go by sentiment, where names have one."""
        moods = [fold(label)[:3] for label in self.labels]
        if first == -1 and sorted(moods) == ["neg", "neu", "pos"]:
            return [moods.index(mood) for mood in sorted(moods)]
        return list(range(len(self.labels)))

    def _counted(self, tokens: Collection[str], first: int) -> dict[str, int | None]:
        places: dict[int | None, int] = dict(enumerate(self.in_order(first), first))
        return {token: places.get(as_index(token)) for token in tokens}

    def unknown(self, token: str, place: str) -> InputError:
        folded = {fold(label): label for label in self.labels}
        close = difflib.get_close_matches(fold(token), folded, n=1)
        hint = f"Did you mean {folded[close[0]]!r}? " if close and as_number(token) is None else ""
        if (number := as_number(token)) in IGNORED:
            hint = "If it marks rows to ignore, remove those rows. "
        elif number is not None and 0 < number < 1:
            hint = "Soft labels are not read: give the class of each row. "
        return InputError(
            f"{place}: unknown label {shown(token)}. {hint}Use one of {listed(self.labels)}, "
            f"or an index from 0 to {len(self.labels) - 1}. "
            "If the model's labels go by other names here, list them with --labels."
        )


def read_label_names(source: str | os.PathLike[str] | Collection[str]) -> tuple[str, ...]:
    """Names in the order of the model's outputs, from a list, or "a,b,c", or a file with one a line or a JSON list."""
    origin = "The list of labels"
    values: Any = source
    if isinstance(source, str) and "," in source and not os.path.exists(os.path.expanduser(source)):  # noqa: PTH110, PTH111, as Path.exists raises on a long name
        values = source.split(",")
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        lines = [line for line in TextFile.at(path).lines() if line.strip()]
        is_json = format_suffix(path) == ".json" or re.match(r'\s*\[\s*["\d]', "".join(lines))
        origin, values = str(path), load_json(path) if is_json else lines
    if isinstance(values, str | dict | int | float | None) or any(isinstance(v, list | dict) for v in values):
        raise InputError(f'{origin} must be a list of names, such as ["negative", "positive"].')
    names = tuple(as_text(value).strip() for value in values)
    if not names or "" in names:
        raise InputError(
            f"{origin} is empty or has a blank name. Give one name for each output of the model."
        )
    for name, uses in Counter(names).items():
        if uses > 1:
            raise InputError(f"{origin} has the label {name!r} {uses} times. Each output needs its own name.")
    return names
