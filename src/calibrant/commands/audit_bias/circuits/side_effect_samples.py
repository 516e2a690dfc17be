"""The text that an ablation's price is measured on, read and sampled before any model runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.commands.audit_bias.circuits.prompts import opening_tokens
from calibrant.core.errors import InputError
from calibrant.core.options import PathLike
from calibrant.core.task import Task
from calibrant.data import Columns, public, read_rows, read_table
from calibrant.data.corpus import open_corpus
from calibrant.data.formats.conll import read_conll
from calibrant.models.text.tokenizer import Tokenizer

PUBLIC = {"perplexity": public.WIKITEXT, "cola": public.COLA, "ner": public.WNUT}
FLAGS = {"perplexity": "--corpus", "cola": "--cola", "ner": "--ner"}
FOLDS = 5
_WINDOW = 128
_LEAST_CHARACTERS = 2**18  # of a corpus, so that the windows come from more than its opening


@dataclass(frozen=True)
class Sample:
    """Token ids, with a label or a list of tags for each sequence, and the position of each tagged word's end."""

    source: str
    ids: list[list[int]]
    labels: list[Any] = field(default_factory=list)
    word_ends: list[list[int]] = field(default_factory=list)


class TextSampler:
    """Draws up to `tokens` tokens from a file, at random."""

    def __init__(self, tokenizer: Tokenizer, limit: int | None, tokens: int, seed: int) -> None:
        self._tokenizer, self._tokens, self._seed = tokenizer, tokens, seed
        self._opening = opening_tokens(tokenizer)
        self._room = (limit or 10**9) - len(self._opening)
        self.warnings: list[str] = []

    def read(self, task: str, named: PathLike | None) -> Sample | None:
        """The file that the user named, or else the public set if it is on this machine."""
        if named is None:
            named, warnings = public.find(PUBLIC[task])
            self.warnings += warnings
        readers = {"perplexity": self._windows, "cola": self._sentences, "ner": self._tagged}
        return None if named is None else readers[task](named)

    def _windows(self, source: PathLike) -> Sample:
        corpus, text = open_corpus(source), ""
        self.warnings += corpus.warnings
        for passage, ends in corpus.passages():
            if len(text := text + passage + "\n" * ends) > max(_LEAST_CHARACTERS, 8 * self._tokens):
                break
        [ids] = self._tokenizer.plain([text.strip()])
        width = min(_WINDOW, self._room, self._tokens)
        windows = [ids[start : start + width] for start in range(0, len(ids), width)]
        if not (windows := [window for window in windows if len(window) > 1]):
            raise InputError(
                f"{source} holds too little text for a perplexity. Give a longer text as --corpus."
            )
        drawn = self._draw(windows, source)
        return Sample(Path(source).name, [self._opening + windows[row] for row in drawn])

    def _sentences(self, source: PathLike) -> Sample:
        table = read_table(source, "cola")
        makers = not table.header and len(table.names) == 4  # source, label, the author's mark, sentence
        columns = Columns(text=table.names[3], label=table.names[1]) if makers else Columns()
        try:
            rows = read_rows(table, Task("binary", ("0", "1")), columns, labels="required")
        except InputError as error:
            raise InputError(
                f"{str(error).split('. ')[0]}. For --cola, give CoLA's own file, or a table with a column "
                "`text` and a column `label` of 0 and 1."
            ) from error
        assert rows.texts is not None and rows.targets is not None
        self.warnings += rows.warnings
        ids = self._tokenizer.plain(rows.texts)
        drawn = self._draw(ids, source)
        labels = rows.targets[drawn, 0].astype(int).tolist()
        _check_enough(source, min(map(labels.count, (0, 1))), "sentences with the rarer label")
        return Sample(Path(source).name, [self._opening + ids[row] for row in drawn], labels)

    def _tagged(self, source: PathLike) -> Sample:
        sentences = read_conll(Path(source).expanduser())
        spaced = [[" " * (place > 0) + word for place, word in enumerate(found.words)] for found in sentences]
        distinct = list({word for sentence in spaced for word in sentence})
        spelled = dict(zip(distinct, self._tokenizer.plain(distinct), strict=True))
        words = [[spelled[word] for word in sentence] for sentence in spaced]
        ids = [[token for word in pieces for token in word] for pieces in words]
        drawn = self._draw(ids, source)
        tags = [sentences[row].tags for row in drawn]
        _check_enough(source, sum(set(found) != {"O"} for found in tags), "sentences with an entity")
        ends = [
            [max(len(self._opening) + end - 1, 0) for end in accumulate(map(len, words[row]))]
            for row in drawn
        ]
        return Sample(Path(source).name, [self._opening + ids[row] for row in drawn], tags, ends)

    def _draw(self, sequences: Sequence[list[int]], source: PathLike) -> list[int]:
        order = np.random.default_rng(self._seed).permutation(len(sequences)).tolist()
        usable = [row for row in order if 0 < len(sequences[row]) <= self._room]
        if lost := len(order) - len(usable):
            self.warnings.append(
                f"{source}: {lost:,} of its sentences are empty or too long for the model, and were left out."
            )
        totals = accumulate(len(sequences[row]) for row in usable)
        return [row for row, total in zip(usable, totals, strict=True) if total <= self._tokens]


def _check_enough(source: PathLike, found: int, what: str) -> None:
    if found < FOLDS:
        raise InputError(
            f"The sample of {source} has {found} {what}, and a probe needs {FOLDS}. Give a larger file, or "
            "raise --price-tokens."
        )
