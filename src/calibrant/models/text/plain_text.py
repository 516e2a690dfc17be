"""A user's text is only text: `</s>` in it is four characters, and not the end token."""

import copy
import json
import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self


class PlainText:
    """Spells out the tokens in `special`. A text that holds none of them is left to the tokenizer as it is."""

    def __init__(self, tokenizer: Any, special: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        self.special = sorted({token for token in special if len(token) > 1}, key=lambda t: (-len(t), t))
        self.pattern = _any_of(self.special)
        self._folded = _any_of(map(_fold, self.special))

    @classmethod
    def for_classifier(cls, tokenizer: Any) -> Self:
        """Only tokens with a role, such as the end or the padding. Texts are meant to hold a marker such as `[E1]`."""
        return cls(tokenizer, (t for t in tokenizer.special_tokens_map.values() if isinstance(t, str)))

    @classmethod
    def for_prompts(cls, tokenizer: Any) -> Self:
        """Every special token, as a language model's markers start and end the turns of a chat."""
        added = tokenizer.added_tokens_decoder.values()
        return cls(tokenizer, [*tokenizer.all_special_tokens, *(t.content for t in added if t.special)])

    def holds_special(self, *texts: str) -> bool:
        return any(self._folded.search(_fold(text)) for text in texts)

    def tokenizer_for(self, *texts: str) -> Any:
        return self.speller if self.holds_special(*texts) else self._tokenizer

    @cached_property
    def speller(self) -> Any:
        speller = copy.copy(self._tokenizer)
        speller.split_special_tokens = True
        if hasattr(speller, "backend_tokenizer"):
            speller._tokenizer = self.backend()
        return speller

    def backend(self) -> Any:
        """A new `tokenizers.Tokenizer`, which spells the tokens out once its `encode_special_tokens` is set."""
        from tokenizers import Regex, Tokenizer
        from tokenizers.pre_tokenizers import Sequence, Split

        rules = json.loads(self._tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for added in rules["added_tokens"]:
            added["special"] = added["content"] in self.special
        backend = Tokenizer.from_str(json.dumps(rules))
        if self.special and rules["model"]["type"] != "BPE":
            # The vocabularies of T5 and XLM-RoBERTa would still find the token whole. No merge of BPE makes it.
            starts = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in self.special)
            steps = [backend.pre_tokenizer, Split(Regex(starts), "merged_with_previous")]
            backend.pre_tokenizer = Sequence([step for step in steps if step is not None])
        return backend


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")


def _fold(text: str) -> str:
    """A tokenizer may normalise a text before it looks for its tokens."""
    return unicodedata.normalize("NFKC", text).lower()
