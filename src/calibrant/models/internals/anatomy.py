"""What a few rows reveal about a model: its head, its depths, its dropout and how it may be batched."""

import copy
import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from calibrant.core.encoded import Inputs, Watcher
from calibrant.core.errors import InputError, NotApplicable
from calibrant.core.likelihood import ABSENT
from calibrant.core.memory import in_halves
from calibrant.models.internals.depths import Depths, Tap, pooling
from calibrant.models.internals.head import Head, NoHead, find_head, watching
from calibrant.models.internals.trace import trace
from calibrant.models.loading.weights import private_copy
from calibrant.models.running import dropout
from calibrant.models.running.batching import Batch, Batchable, TokenRows
from calibrant.models.running.fast_blocks import FastBlocks, is_stock
from calibrant.models.running.network import Network

LOGITS, FEATURES, VARIANCE, LAYER = "logits", "features", "variance", "layer/"
_SAMPLE_ROWS = 8
_DROPOUT_TRIES = 16


class Anatomy:
    def __init__(self, network: Network, sample: Inputs) -> None:
        if not len(sample):
            raise InputError("There are no rows to run the model on. Give at least one.")
        self._network = network
        self._rows = network.rows(sample.take(range(min(len(sample), _SAMPLE_ROWS))))
        self._mates = _batch_mates(self._rows)
        self.head: Head | None = None
        self.head_problem: str | None = None
        # A model that is random in eval mode is refused below, but must not move the global generator first.
        with torch.random.fork_rng([network.device] if network.device.type == "cuda" else []):
            logits = network.logits(self._mixed())
            check_finite(logits, self._mates * 3, "")
            sites = trace(network, self._copies(2), self._copies(3))
            self._check_rows_independent(logits[0])
        self.outputs: int = logits.shape[1]
        self.depths = Depths(network, sites)
        try:
            self.head = find_head(network, sites, self._mixed(), logits)
        except NoHead as problem:
            self.head_problem = str(problem)
        self.head_dropout = self._head_dropout()
        network.pads = self._ignores_padding()
        self._fast = FastBlocks(network.module)
        self.runs_fast = bool(self._fast) and self._fast_agrees()

    def run(
        self, batch: Batch, taps: Mapping[str, Tap], watcher: Watcher | None = None, *, fast: bool = False
    ) -> dict[str, Tensor]:
        """Logits, features and pooled states of a placed batch, still on the device.

        `fast` lets `FastBlocks` stand in, unless a watcher has to see the model's own operations.
        A batch that runs out of memory is run in parts.
        """
        if torch.compiler.is_exporting() or batch.rows == 1:
            return self._run(batch, taps, watcher, fast)
        parts = in_halves(lambda rows: self._run(batch.take(rows), taps, watcher, fast), range(len(batch)))
        return (
            parts[0] if len(parts) == 1 else {name: torch.cat([p[name] for p in parts]) for name in parts[0]}
        )

    def _run(
        self, batch: Batch, taps: Mapping[str, Tap], watcher: Watcher | None, fast: bool
    ) -> dict[str, Tensor]:
        if watcher is not None:
            with watcher.watching(self._network.module) as variance_of:
                found = self._run(batch, taps, None, False)
                return found | {VARIANCE: variance_of(found[LOGITS])}
        with (
            pooling(taps, batch, self._network.output_dtype) as states,
            self._fast.standing_in() if fast else nullcontext(),
        ):
            if self.head is None:
                parts = {LOGITS: self._network.logits(batch)}
            else:
                parts = dict(zip((LOGITS, FEATURES), self.head.run(self._network, batch), strict=True))
        if skipped := [name for name in taps if name not in states]:
            raise InputError(
                f"{self._network.name} skips the layer {skipped[0]!r} for some rows. Name others."
            )
        return parts | {LAYER + name: states[name] for name in taps}

    def twins(self, count: int) -> list["Anatomy"]:
        """Copies that share only the weights, for other threads. There are none if the model's code is unknown."""
        known = count and self.runs_fast and self._network.scorer is None and is_stock(self._network.module)
        return [self._twin() for _ in range(count)] if known else []

    def _twin(self) -> "Anatomy":
        own, network = self._network.module, copy.copy(self._network)
        network.module = private_copy(own, network.device)
        stand_ins: list[tuple[Any, Any]] = [
            *zip(own.modules(), network.module.modules(), strict=True),
            (self._network, network),
            (self._fast, FastBlocks(network.module, self._fast)),
            (self._rows, self._rows),
        ]
        return copy.deepcopy(self, {id(old): new for old, new in stand_ins})

    @property
    def widths(self) -> dict[str, int]:
        """The columns of the logits, and of the features if `run` returns them."""
        return {LOGITS: self.outputs} | ({} if self.head is None else {FEATURES: self.head.layer.in_features})

    def noisy_logits(self, batch: Batch, seed: int, draw: int) -> Tensor:
        """One pass of a placed batch, inside `dropout_on`."""
        with dropout.FixedDropout(seed, draw, len(batch), self._dropout_axes):
            return self._network.logits(batch)

    @cached_property
    def dropout_budget(self) -> int:
        """The token budget inside `dropout_on`: one row at a time if a layout of rows defeats the masks."""
        rows, network = (self._mates * 3)[:3], self._network
        together = self.noisy_logits(self._mixed(), 0, 0)
        alone = torch.cat([self.noisy_logits(network.place(self._rows.batch([row])), 0, 0) for row in rows])
        return network.budget if agree(together, alone, network) else 1

    @cached_property
    def _dropout_axes(self) -> dict[int, int | None]:
        def attempt(batch: Batch, draw: int) -> tuple[Tensor, list[torch.Size]]:
            with dropout.FixedDropout(0, draw, len(batch), {}) as mode:
                return self._network.logits(batch), mode.shapes

        first, shapes = attempt(self._mixed(), 0)
        # Two masks over a few units may be equal by chance.
        if not shapes or all(
            torch.equal(first, attempt(self._mixed(), n)[0]) for n in range(1, _DROPOUT_TRIES)
        ):
            raise NotApplicable(
                f"{self._network.name} has no active dropout, so repeated passes do not differ."
            )
        return dropout.row_axes(attempt(self._copies(2), 0)[1], attempt(self._copies(3), 0)[1])

    def _copies(self, count: int) -> Batch:
        return self._network.place(self._rows.batch(self._mates[:1] * count))

    def _mixed(self) -> Batch:
        """Three rows, different ones if the sample allows, starting with the row that `_copies` repeats."""
        return self._network.place(self._rows.batch((self._mates * 3)[:3]))

    def _check_rows_independent(self, among_others: Tensor) -> None:
        if isinstance(self._rows, TokenRows):  # Its mates would pad the row, which is a separate matter.
            among_others = self._network.logits(self._copies(3))[0]
        if not agree(self._network.logits(self._copies(3))[0], among_others, self._network):
            raise InputError(
                f"In eval mode, {self._network.name} gives a row logits that vary from batch to batch. "
                "Make its dropout follow self.training, and its batch normalisation track running statistics."
            )

    def _ignores_padding(self) -> bool:
        network, rows = self._network, self._rows
        if not isinstance(rows, TokenRows):
            return True
        # Cut the row short, so that there is room for padding even if it is as long as the model allows.
        length = len(rows.columns["input_ids"][self._mates[0]])
        most = min(network.max_length or sys.maxsize, network.family.most_padded)
        padding = min(4, most // 2)
        kept = min(length, most - padding)
        row = TokenRows({name: [c[self._mates[0]][:kept]] for name, c in rows.columns.items()}, rows.pad_id)
        taps = self.depths.taps(self.depths.default)
        alone, padded = (self.run(network.place(row.batch([0], extra)), taps) for extra in (0, padding))
        return all(agree(alone[name], padded[name], network) for name in alone)

    def _fast_agrees(self) -> bool:
        batch, taps = self._mixed(), self.depths.taps(self.depths.default)
        own = self.run(batch, taps)
        try:
            fast = self.run(batch, taps, fast=True)
        except InputError:  # Another release of Transformers may call its blocks in another way.
            return False
        return all(agree(fast[name], own[name], self._network) for name in own)

    def _head_dropout(self) -> float:
        if self.head is None:
            return 0.0
        with watching(self.head.layer) as seen, dropout.FixedDropout(0, 0, 3, {}, force=True) as mode:
            try:
                self._network.logits(self._mixed())
            except NotApplicable:
                return 0.0
        if mode.last is None:
            return 0.0
        rate, output = mode.last
        return float(rate) if torch.equal(output.flatten(), seen[0].flatten()) else 0.0


def _batch_mates(rows: Batchable) -> list[int]:
    """Up to three rows that can share a batch. Of texts, the shortest, which cost least."""
    plan = list(rows.plan(sys.maxsize))
    if isinstance(rows, TokenRows):
        return [row for batch in plan for row in batch][::-1][:3]
    return max(plan, key=len)[:3]


def agree(a: Tensor, b: Tensor, network: Network) -> bool:
    """Whether two results differ by no more than rounding in the model's precision could explain."""
    a, b = a.cpu().double(), b.cpu().double()
    rounding = max(8 * torch.finfo(network.dtype).eps, 1e-4 if network.device.type == "cpu" else 5e-3)
    return bool((a - b).abs().max() <= rounding * (b.where(b != ABSENT, 0).abs().max() + 0.1))


def check_finite(values: Tensor, rows: Sequence[int], what: str, kind: str = "logits") -> None:
    """`rows` gives the index in the split of each row of `values`."""
    if math.isfinite(values.sum()):  # Far quicker than a look at each value.
        return
    bad = (~values.isfinite().all(1)).nonzero()[:, 0].tolist()
    if bad:
        where = f"row {min(rows[i] for i in bad) + 1}" + (f" of {what}" if what else "")
        raise InputError(
            f"The model's {kind} for {where} are NaN or infinite. Check that row and the weights, or run a "
            "half-precision model in float32."
        )
