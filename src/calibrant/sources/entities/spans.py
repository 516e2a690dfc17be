"""From the tags of words to entities, each with the evidence for it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calibrant.data.formats.conll import entities, parse_tag
from calibrant.models.inputs import TextInputs
from calibrant.sources.entities.reading import Span
from calibrant.sources.entities.tagger import Tagging
from calibrant.sources.entities.words import Words

LOGIT_SCALE = 4.0
"""Log-odds are divided by it, so that all features have about one size."""
_FLOOR = 1e-6
_CONTEXT = 150  # characters on either side of a mistake


@dataclass(frozen=True)
class Entity:
    """`row` is the position of its text, and `truths` are the labelled entities that it overlaps."""

    row: int
    text: str
    start: int
    end: int
    kind: str
    truths: tuple[Span, ...] = ()

    @property
    def name(self) -> str:
        return self.text[self.start : self.end]


@dataclass(frozen=True)
class Found:
    """Entities as the rows of `Encoded`."""

    entities: Sequence[Entity]

    def __len__(self) -> int:
        return len(self.entities)

    def take(self, rows: Sequence[int]) -> "Found":
        return Found([self.entities[row] for row in rows])

    def ids(self) -> list[str]:
        texts = TextInputs([one.text for one in self.entities]).ids()
        return [f"{text}:{one.start}" for text, one in zip(texts, self.entities, strict=True)]

    def shown(self, row: int) -> dict[str, Any]:
        one = self.entities[row]
        truths = [f"{one.text[span.start : span.end]} ({span.label})" for span in one.truths]
        return {
            "text": one.text[max(one.start - _CONTEXT, 0) : one.end + _CONTEXT],
            "label": ", ".join(truths) or "(no entity)",
            "prediction": f"{one.name} ({one.kind})",
            "start": one.start,
            "end": one.end,
        }


def types_of(tags: Sequence[str]) -> list[str]:
    return [kind for kind in dict.fromkeys(parse_tag(tag)[1] for tag in tags) if kind]


def decode(
    tagging: Tagging, texts: Sequence[str], tags: Sequence[str], first_row: int
) -> Iterator[tuple[Entity, list[float], dict[str, Tensor]]]:
    """Each entity, its features and its pooled states. A word has the tag of its first piece."""
    kinds = ["", *types_of(tags)]
    by_kind = np.array([[parse_tag(tag)[1] == kind for kind in kinds] for tag in tags], dtype=np.float64)
    first, mean, done, taken = tagging.first.double().numpy(), tagging.mean.double().numpy(), 0, 0
    for row, (text, words) in enumerate(zip(texts, tagging.words, strict=True), first_row):
        own = slice(done, done := done + len(words))
        chosen = [tags[index] for index in first[own].argmax(1)]
        names = [text[start:end] for start, end in words.spans.tolist()]
        capitals = sum(name[0].isupper() for name in names) / max(len(names), 1)
        read = _Read(
            words, names, chosen, first[own].max(1), first[own] @ by_kind, mean[own] @ by_kind, capitals
        )
        for head, tail, kind in sorted(entities(chosen)):
            entity = Entity(row, text, int(words.spans[head, 0]), int(words.spans[tail, 1]), kind)
            rows = slice(taken, taken := taken + tail + 1 - head)
            states = {name: values[rows].mean(0) for name, values in tagging.states.items()}
            yield entity, read.features(entity, head, tail, kinds.index(kind)), states


@dataclass(frozen=True)
class _Read:
    """One text. `top` is the probability of each word's tag.

    `first` and `mean`, (words, 1 + types), are those of no entity and of each type, as in `Tagging`.
    """

    words: Words
    names: list[str]
    tags: list[str]
    top: np.ndarray
    first: np.ndarray
    mean: np.ndarray
    capitals: float

    def features(self, entity: Entity, head: int, tail: int, kind: int) -> list[float]:
        """The first is the log-odds of the model's own score, which is the mean of `top`."""
        own, name, count = slice(head, tail + 1), entity.name, tail + 1 - head
        top, first = self.top[own], self.first[own]
        probs = [top.mean(), top.min(), top[0], top[-1], first[:, kind].min(), first[:, 0].max()]
        probs += [np.delete(first, [0, kind], 1).sum(1).max(), self.mean[own, kind].min()]
        pieces = self.words.pieces[tail, 1] - self.words.pieces[head, 0]
        shape = [name[0].isupper(), name.isupper(), name.islower(), any(map(str.isdigit, name))]
        shape += [not name[0].isalnum() or not name[-1].isalnum(), parse_tag(self.tags[head])[0] in "IE"]
        return [
            *map(_log_odds, probs),
            *(math.log(size) for size in (count, pieces / count, len(name) / count / 5)),
            *self._neighbour(head - 1, entity.text[max(entity.start - 1, 0) : entity.start]),
            *self._neighbour(tail + 1, entity.text[entity.end : entity.end + 1]),
            *map(float, shape),
            self.capitals,
            *(float(kind == other) for other in range(1, self.first.shape[1])),
        ]

    def _neighbour(self, word: int, gap: str) -> list[float]:
        """Signs that the span should have gone on."""
        if not 0 <= word < len(self.names):
            return [1.0, _log_odds(1e-4), 0.0, 0.0, 0.0, 0.0]
        name = self.names[word]
        signs = [self.tags[word] != "O", name[0].isupper(), not name[0].isalnum(), not gap.isspace()]
        return [0.0, _log_odds(1 - self.first[word, 0]), *map(float, signs)]


def _log_odds(probability: float) -> float:
    kept = min(max(probability, _FLOOR), 1 - _FLOOR)
    return math.log(kept / (1 - kept)) / LOGIT_SCALE


def feature_count(tags: Sequence[str]) -> int:
    return 30 + len(types_of(tags))


def stacked(rows: Sequence[Tensor], width: int) -> Tensor:
    return torch.stack(list(rows)) if rows else torch.empty(0, width)
