"""A text as tokens, words and overlapping windows."""

import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.models.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Words:
    """`pieces` holds each word's first token and the one after its last, and `spans` the same in characters.

    `before` and `after` are the special tokens that go around any run of `tokens`.
    """

    tokens: list[int]
    before: list[int]
    after: list[int]
    pieces: np.ndarray
    spans: np.ndarray

    def __len__(self) -> int:
        return len(self.pieces)

    def windows(self, max_length: int | None) -> list["Window"]:
        """They overlap by half, and a word belongs to the one whose middle is nearest."""
        total = len(self.tokens)
        size = total if max_length is None else min(total, max_length - len(self.before) - len(self.after))
        if not len(self):
            return []
        starts = np.array([*range(0, total - size, max(size // 2, 1)), total - size])
        borders = (starts[:-1] + starts[1:] + size) / 2
        cuts = [0, *self.pieces[:, 0].searchsorted(borders).tolist(), len(self)]
        return [
            Window(
                [*self.before, *self.tokens[start : start + size], *self.after],
                first,
                self.pieces[first:stop].clip(max=start + size) - start + len(self.before),
            )
            for start, first, stop in zip(starts.tolist(), cuts, cuts[1:], strict=False)
            if first < stop
        ]


@dataclass(frozen=True)
class Window:
    """One row for the model. It speaks for the words from `first` on, which lie at `pieces` among its `ids`."""

    ids: list[int]
    first: int
    pieces: np.ndarray


def split_words(tokenizer: Tokenizer, text: str) -> Words:
    """A word's span holds no space at either end, whatever the tokenizer's offsets count."""
    reader: Any = tokenizer.text.tokenizer_for(text)
    encoded = reader(text, truncation=False, padding=False, return_offsets_mapping=True, verbose=False)
    ids, owners = encoded["input_ids"], encoded.word_ids()
    own = [place for place, owner in enumerate(owners) if owner is not None] or [0, -1]
    inside = slice(own[0], own[-1] + 1)
    # SentencePiece ends a word only at a space, so "Paris," would be one, and so would a sentence of Chinese.
    by_spaces = not getattr(reader.backend_tokenizer.model, "continuing_subword_prefix", None)
    found: list[list[int]] = []
    last = None
    for place, (owner, (start, end)) in enumerate(
        zip(owners[inside], encoded["offset_mapping"][inside], strict=True)
    ):
        if not found or owner != last or (by_spaces and _breaks(text, found[-1][2], found[-1][3], start)):
            found.append([place, place, start, end])
        found[-1][1], found[-1][3], last = place + 1, max(end, found[-1][3]), owner
    rows = [[first, stop, *trimmed(text, start, end)] for first, stop, start, end in found]
    table = np.array([row for row in rows if row[2] < row[3]], dtype=np.int64).reshape(-1, 4)
    return Words(ids[inside], ids[: inside.start], ids[inside.stop :], table[:, :2], table[:, 2:])


def trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    part = text[start:end]
    return end - len(part.lstrip()), start + len(part.rstrip())


def _breaks(text: str, first: int, stop: int, start: int) -> bool:
    """Whether the token at `start` cannot go on with the word that runs from `first` to `stop`."""
    return (
        start >= stop
        and bool(text[first:stop].strip())
        and any(map(_stands_alone, text[stop - 1 : start + 1]))
    )


def _stands_alone(character: str) -> bool:
    return unicodedata.category(character)[0] == "P" or unicodedata.name(character, "").startswith("CJK")
