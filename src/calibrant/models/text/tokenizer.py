"""A private copy of a Hugging Face tokenizer, with truncation and fingerprints."""

import copy
import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

from calibrant.core.errors import InputError
from calibrant.models.inputs import MASK, TextInputs
from calibrant.models.loading.writing import as_os_error
from calibrant.models.text.long_text import portions, shortened, shortened_pair
from calibrant.models.text.plain_text import PlainText

_PROBES = ["The quick brown Fox, isn't it?", "  naïve CAFÉ\tＡ 12.50\n中文 🙂 ", "unbelievably"]


class Tokenizer:
    """Calling a tokenizer changes its truncation settings, so the user's own is never called."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "get_vocab") or not callable(tokenizer):
            raise InputError(
                f"tokenizer= is a {type(tokenizer).__name__}. Give a transformers tokenizer or its folder."
            )
        self.inner = copy.deepcopy(tokenizer)
        self.text = PlainText.for_classifier(self.inner)

    @property
    def limit(self) -> int | None:
        """The length that the tokenizer says its model supports. A huge number stands for none."""
        return int(self.inner.model_max_length) if self.inner.model_max_length < 10**9 else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and of what some probe texts become, whatever class or file holds them."""
        probes = [
            _run(self.inner, _PROBES, pairs, None, True)["input_ids"] for pairs in (None, _PROBES[::-1])
        ]
        return hashlib.sha256(
            json.dumps([sorted(self.inner.get_vocab().items()), probes]).encode()
        ).hexdigest()

    @cached_property
    def settings(self) -> list[Any]:
        """All that decides the token ids, for a cache key."""
        rules = {}
        if hasattr(self.inner, "backend_tokenizer"):
            rules = json.loads(self.inner.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        options = [self.inner.truncation_side, self.inner.model_input_names, self.inner.split_special_tokens]
        return [
            self.fingerprint,
            hashlib.sha256(json.dumps(rules, sort_keys=True).encode()).hexdigest(),
            options,
            self.text.special,
        ]

    def encode(self, inputs: TextInputs, max_length: int | None) -> tuple[dict[str, list[list[int]]], int]:
        """Unpadded ids for each input of the model, and the number of rows that were cut short."""
        special = self.inner.num_special_tokens_to_add(pair=inputs.pairs is not None)
        if max_length is not None and max_length <= special:
            raise InputError(
                f"max_length {max_length} leaves no room beside the {special} special tokens. Raise it."
            )
        if max_length is not None:
            inputs = self._shortened(inputs, max_length + 1)
        columns = self._call(inputs.texts, inputs.pairs, max_length)
        ids = columns["input_ids"]
        for row in (row for row, tokens in enumerate(ids) if not tokens):
            for name, column in columns.items():
                column[row] = [self.blank() if name == "input_ids" else 0]
        full = inputs.take([row for row, tokens in enumerate(ids) if len(tokens) == max_length])
        if max_length is None or not len(full):
            return columns, 0
        longer = self._call(full.texts, full.pairs, max_length + 1)["input_ids"]
        return columns, sum(len(tokens) > max_length for tokens in longer)

    def plain(self, texts: list[str]) -> list[list[int]]:
        """The tokens of whole texts, with no special ones around them."""
        return self._call(texts, None, None, special=False)["input_ids"] if texts else []

    def _ids(self, text: str) -> list[int]:
        return self.plain([text])[0]

    def _shortened(self, inputs: TextInputs, count: int) -> TextInputs:
        side = self.inner.truncation_side
        if inputs.pairs is None:
            return TextInputs([shortened(text, count, self._ids, side) for text in inputs.texts])
        rows = [
            shortened_pair(*row, count, self._ids, side)
            for row in zip(inputs.texts, inputs.pairs, strict=True)
        ]
        return TextInputs([row[0] for row in rows], [row[1] for row in rows])

    def standalone(self, max_length: int | None) -> str | None:
        """JSON for the `tokenizers` library that cuts and pads as `encode` does. None if it cannot hold this one."""
        if not hasattr(self.inner, "backend_tokenizer"):
            return None
        backend = self.text.backend()
        backend.enable_padding()
        if max_length is not None:
            backend.enable_truncation(max_length, direction=self.inner.truncation_side)
        return backend.to_str()

    def save(self, folder: Path) -> None:
        self._call([""], None, None)  # clears the truncation that the last call set
        with as_os_error(folder):
            self.inner.save_pretrained(folder)

    def blank(self) -> int:
        """The token that stands for a text with no tokens, which no model can run."""
        known = (self.inner.bos_token_id, self.inner.eos_token_id, self.inner.unk_token_id)
        return next((token for token in known if token is not None), 0)

    def _call(
        self, texts: list[str], pairs: list[str] | None, max_length: int | None, *, special: bool = True
    ) -> dict[str, list[list[int]]]:
        rows = list(zip(texts) if pairs is None else zip(texts, pairs, strict=True))
        columns: dict[str, list[list[int]]] = {}
        for span in portions([sum(map(len, row)) for row in rows]):
            for name, column in _run(
                self.inner, texts[span], pairs and pairs[span], max_length, special
            ).items():
                columns.setdefault(name, []).extend(column)
        for index, row in enumerate(rows):
            if self.text.holds_special(*row):
                spelled = _run(self.text.speller, [row[0]], list(row[1:]) or None, max_length, special)
                for name, (tokens,) in spelled.items():
                    columns[name][index] = tokens
        return columns


def _run(
    tokenizer: Any, texts: list[str], pairs: list[str] | None, max_length: int | None, special: bool
) -> dict[str, list[list[int]]]:
    encoded = tokenizer(
        _encodable(texts),
        None if pairs is None else _encodable(pairs),
        truncation=max_length is not None,
        max_length=max_length,
        add_special_tokens=special,
        padding=False,
        return_attention_mask=False,
        verbose=False,
    )
    return {name: column for name, column in encoded.items() if name != MASK}


def _encodable(texts: list[str]) -> list[str]:
    """Half of a surrogate pair, as a cut emoji leaves in JSON, would crash the tokenizer."""
    return [
        text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        for text in texts
    ]
