"""Pre-training as a job for the loop: predict each next token in windows of a corpus."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calibrant.core.errors import InputError
from calibrant.training.machine import Machine
from calibrant.training.seeds import generator
from calibrant.training.tokens import Shards

_VAL_SHARE = 0.05
_VAL_STRETCHES = 32
_FEWEST_WINDOWS = 4


class Windows:
    """Window w holds the tokens from w·context to (w + 1)·context, so each token is a target once.

    Validation takes evenly spaced stretches: they sample every source in a corpus, also if it is one file.
    """

    def __init__(self, shards: Shards, context: int, val_tokens: int) -> None:
        self.shards, self.context = shards, context
        count = (shards.tokens - 1) // context
        if count < _FEWEST_WINDOWS:
            raise InputError(
                f"The corpus has {shards.tokens:,} tokens, and training needs over "
                f"{_FEWEST_WINDOWS * context:,}. Give more text."
            )
        held = max(1, min(val_tokens // context, round(_VAL_SHARE * count)))
        stretches = min(_VAL_STRETCHES, held)
        ends = np.arange(1, stretches + 1) * count // stretches
        self.val = (ends[:, None] + np.arange(-(held // stretches), 0)).ravel()
        self.train = np.delete(np.arange(count), self.val)

    def read(self, windows: Sequence[int] | np.ndarray) -> np.ndarray:
        """(windows, context + 1) token ids."""
        return np.stack(
            [self.shards.read(int(window) * self.context, self.context + 1) for window in windows]
        )

    def unigram_loss(self) -> float:
        """The validation loss of the other tokens' frequencies, each count raised by one."""
        held = np.bincount(self.read(self.val)[:, 1:].ravel(), minlength=len(self.shards.counts))
        counts = np.array(self.shards.counts) - held + 1
        return float(-(held * np.log(counts / counts.sum())).sum() / held.sum())


@dataclass
class NextToken:
    """The loss is in nats a token. `extra_scores` joins in at each validation."""

    module: nn.Module
    windows: Windows
    batch_size: int
    micro_batch: int
    seed: int
    machine: Machine
    extra_scores: Callable[[], dict[str, float]]
    _epoch: tuple[int, np.ndarray] | None = None

    def rate_factor(self, parameter: str) -> float:
        return 1.0

    def micro_batches(self, step: int) -> Sequence[Sequence[int]]:
        """Every window comes once, in random order, before any comes again."""
        chosen = []
        for position in range(step * self.batch_size, (step + 1) * self.batch_size):
            epoch, index = divmod(position, len(self.windows.train))
            if self._epoch is None or self._epoch[0] != epoch:
                self._epoch = epoch, generator(self.seed, "epoch", epoch).permutation(self.windows.train)
            chosen.append(int(self._epoch[1][index]))
        return self._cut(chosen)

    def loss(self, module: nn.Module, items: Sequence[int]) -> tuple[Tensor, int]:
        ids = torch.from_numpy(self.windows.read(items)).to(self.machine.device)
        logits = module(input_ids=ids[:, :-1], use_cache=False).logits
        mean = F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())
        return mean * len(items), len(items) * self.windows.context

    def validate(self) -> dict[str, float]:
        processes, val = self.machine.processes, self.windows.val.tolist()
        own = self._cut(val)[processes.rank :: processes.count]
        summed = sum(self.loss(self.module, items)[0].item() for items in own)
        total = processes.total(torch.tensor(summed, dtype=torch.float64))
        return {"loss": total.item() / len(val)} | self.extra_scores()

    def _cut(self, windows: list[int]) -> list[list[int]]:
        return [windows[at : at + self.micro_batch] for at in range(0, len(windows), self.micro_batch)]
