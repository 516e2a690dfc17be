"""A private copy of a Hugging Face tokenizer, with truncation and fingerprints."""

import copy
import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

from calibrant.core.errors import InputError
from calibrant.models.inputs import MASK, TextInputs
from calibrant.models.writing import as_os_error

_PROBES = ["The quick brown Fox, isn't it?", "  naïve CAFÉ\tＡ 12.50\n中文 🙂 ", "unbelievably"]


class Tokenizer:
    """Calling a tokenizer changes its truncation settings, so the user's own is never called."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "get_vocab") or not callable(tokenizer):
            raise InputError(
                f"tokenizer= is a {type(tokenizer).__name__}. Give a transformers tokenizer or its folder."
            )
        self.inner = copy.deepcopy(tokenizer)

    @property
    def limit(self) -> int | None:
        """The length that the tokenizer says its model supports. A huge number stands for none."""
        return int(self.inner.model_max_length) if self.inner.model_max_length < 10**9 else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and of what some probe texts become, whatever class or file holds them."""
        probes = [self._call(_PROBES, pairs, None)["input_ids"] for pairs in (None, _PROBES[::-1])]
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
        ]

    def encode(self, inputs: TextInputs, max_length: int | None) -> tuple[dict[str, list[list[int]]], int]:
        """Unpadded ids for each input of the model, and the number of rows that were cut short."""
        special = self.inner.num_special_tokens_to_add(pair=inputs.pairs is not None)
        if max_length is not None and max_length <= special:
            raise InputError(
                f"max_length {max_length} leaves no room beside the {special} special tokens. Raise it."
            )
        columns = self._call(inputs.texts, inputs.pairs, max_length)
        ids = columns["input_ids"]
        for row in (row for row, tokens in enumerate(ids) if not tokens):
            for name, column in columns.items():
                column[row] = [self._blank() if name == "input_ids" else 0]
        full = inputs.take([row for row, tokens in enumerate(ids) if len(tokens) == max_length])
        if max_length is None or not len(full):
            return columns, 0
        longer = self._call(full.texts, full.pairs, max_length + 1)["input_ids"]
        return columns, sum(len(tokens) > max_length for tokens in longer)

    def save(self, folder: Path) -> None:
        self._call([""], None, None)  # clears the truncation that the last call set
        with as_os_error(folder):
            self.inner.save_pretrained(folder)

    def _blank(self) -> int:
        """The token that stands for a text with no tokens, which no model can run."""
        known = (self.inner.bos_token_id, self.inner.eos_token_id, self.inner.unk_token_id)
        return next((token for token in known if token is not None), 0)

    def _call(
        self, texts: list[str], pairs: list[str] | None, max_length: int | None, *, special: bool = True
    ) -> dict[str, list[list[int]]]:
        encoded = self.inner(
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
