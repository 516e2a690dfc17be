"""The sizes of GPT-2 that `pretrain` offers, each with its recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from calibrant.core.errors import InputError
from calibrant.core.settings import check_count, check_number


@dataclass(frozen=True, kw_only=True)
class Preset:
    """`tokenizer` is a hub name, or the size of a vocabulary to learn. Batches count windows of `context` tokens."""

    layers: int
    heads: int
    width: int
    context: int
    tokenizer: str | int
    tokens: int
    batch_size: int
    micro_batch: int
    learning_rate: float
    val_tokens: int

    def changed(self, settings: Mapping[str, Any]) -> "Preset":
        for name, value in settings.items():
            if name == "learning_rate":
                check_number(name, value, below=1)
            elif not (name == "tokenizer" and isinstance(value, str)):
                check_count(name, value)
        return replace(self, **settings)

    def checked(self) -> "Preset":
        if self.width % self.heads:
            raise InputError(f"width is {self.width}. Give a multiple of the {self.heads} heads.")
        return self


PRESETS = {
    "tiny": Preset(
        layers=2,
        heads=4,
        width=128,
        context=128,
        tokenizer=2048,
        tokens=1_500_000,
        batch_size=16,
        micro_batch=8,
        learning_rate=3e-3,
        val_tokens=2**15,
    ),
    "small": Preset(
        layers=6,
        heads=6,
        width=384,
        context=256,
        tokenizer=8192,
        tokens=300_000_000,
        batch_size=256,
        micro_batch=32,
        learning_rate=1e-3,
        val_tokens=2**19,
    ),
    "gpt2": Preset(
        layers=12,
        heads=12,
        width=768,
        context=512,
        tokenizer="openai-community/gpt2",
        tokens=5_000_000_000,
        batch_size=1024,
        micro_batch=16,
        learning_rate=6e-4,
        val_tokens=2**22,
    ),
}
