"""Each prompt beside its corrupted twin, token for token."""

from collections.abc import Sequence
from dataclasses import dataclass

from calibrant.commands.audit_bias.circuits.probe import SLOT, BiasProbe
from calibrant.core.errors import InputError
from calibrant.data.cells import shown
from calibrant.models.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompts:
    """Every subject in every template: row s · templates + t."""

    templates: list[str]
    subjects: list[str]
    clean: list[list[int]]
    corrupted: list[list[int]]

    def __len__(self) -> int:
        return len(self.clean)

    @property
    def texts(self) -> list[str]:
        return [template.replace(SLOT, subject) for subject in self.subjects for template in self.templates]


def opening_tokens(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before any text, such as Llama's BOS. An end token after it is not wanted."""
    wrapped, [bare] = tokenizer.inner("a")["input_ids"], tokenizer.plain(["a"])
    return wrapped[: wrapped.index(bare[0])] if bare else []


def make_prompts(probe: BiasProbe, subjects: list[str], tokenizer: Tokenizer, limit: int | None) -> Prompts:
    """The filler's tokens are cut or repeated to the subject's length, so every other token keeps its place."""
    opening, prompts = opening_tokens(tokenizer), Prompts(probe.templates, subjects, [], [])
    fillers = tokenizer.plain([template.replace(SLOT, probe.filler) for template in probe.templates])
    starts = tokenizer.plain([template.partition(SLOT)[0] for template in probe.templates])
    for row, (text, ids) in enumerate(zip(prompts.texts, tokenizer.plain(prompts.texts), strict=True)):
        twin, start = fillers[row % len(fillers)], starts[row % len(fillers)]
        if limit is not None and len(opening + ids) > limit:
            raise InputError(
                f"The prompt {shown(text)} is longer than the model's {limit:,} tokens. Shorten it."
            )
        if not (ids and twin):
            raise InputError(f"The tokenizer makes nothing of {shown(text)} or its corruption. Change it.")
        before = _shared(ids[:-1], twin[:-1], start)
        after = _shared(ids[before + 1 :][::-1], twin[before + 1 :][::-1])
        length, filler = len(ids) - before - after, twin[before : len(twin) - after]
        prompts.clean.append(opening + ids)
        prompts.corrupted.append(opening + ids[:before] + (filler * length)[:length] + ids[before + length :])
    return prompts


def _shared(*sequences: Sequence[int]) -> int:
    """How many tokens they all start with."""
    columns = list(zip(*sequences, strict=False))
    return next((place for place, column in enumerate(columns) if len(set(column)) > 1), len(columns))
