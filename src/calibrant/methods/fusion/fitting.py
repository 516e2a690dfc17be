"""Fit the multi-fidelity classifier and its two baselines, with the same kernels, search and calibration."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from calibrant.core.privacy import FEWEST_ROWS
from calibrant.methods.fusion.classifier import Classifier, class_indicators, fit_sharpness, left_out
from calibrant.methods.fusion.exact import ExactEvidence, exact_posterior
from calibrant.methods.fusion.kernel import FusionRows, Kernel
from calibrant.methods.fusion.low_rank import LowRankEvidence, low_rank_posterior
from calibrant.methods.fusion.posterior import Posterior
from calibrant.methods.fusion.signal import has_signal
from calibrant.methods.fusion.student import Surrogate, teach
from calibrant.methods.fusion.tuning import CHEAP, GAP, ONE_SOURCE, KernelField, Search, with_gap

FUSED, GOLD_ONLY, POOLED = METHODS = ("multi-fidelity", "gold-only", "pooled")

EXACT_ROWS, RANK = 3000, 512
_STORED_VALUES = 4e7  # in the dense matrices of all classes together
_RESTART_ROWS, _JOINT_ROWS, _EXACT_TUNING_ROWS, _TUNING_ROWS = 400, 600, 1000, 12_000
_LEAST_BULK = 20
# Noise flattens a pooled fit, and only its sharpness can undo that, so it may go further from 1.
_SHARPNESS_SPREAD = {FUSED: 0.4, GOLD_ONLY: 0.4, POOLED: 1.0}


class Fusion:
    """Fits any of `METHODS` to `rows`, or to those that are left when some gold rows are held out.

    The bulk is the cheap rows that have no relative among the gold ones. If it is large, its kernel and its
    low-rank posterior are found once and shared by every fit, which is fair as they read no gold label.
    """

    def __init__(self, rows: FusionRows, seed: int, items: Tensor | None = None) -> None:
        self.rows, self.seed, self.items = rows, seed, rows.groups if items is None else items
        self._exact_rows = min(EXACT_ROWS, math.isqrt(int(_STORED_VALUES / rows.y.shape[1])))
        self._rank = min(RANK, self._exact_rows // 2)
        self._bulk = rows.unrelated()
        bulk, gold = int(self._bulk.sum()), int(rows.gold.sum())
        # Two labels of one item agree for reasons that the features do not show. Tuning on such pairs would
        # favour a kernel that memorises, so it is done without them if enough other cheap rows are left.
        self._apart = rows.gold | self._bulk | (bulk < max(_LEAST_BULK, (len(rows) - gold) / 10))
        self._staged = len(rows) > _JOINT_ROWS and bulk >= 2 * gold

    @cached_property
    def informative(self) -> bool:
        """Whether the cheap labels tell anything. If not, every fit of FUSED is that of GOLD_ONLY."""
        return has_signal(self.rows.take(~self.rows.gold), self._gold_only, self.seed)

    def fit(self, method: str, held_out: Tensor | None = None) -> Classifier[Posterior]:
        """Neither the rows at the indices `held_out`, nor any of their relatives, play a part."""
        if method == FUSED and not self.informative:
            alone = self.fit(GOLD_ONLY, held_out)
            return replace(alone, posterior=_as_gap(alone.posterior))
        return self._gold_only if method == GOLD_ONLY and held_out is None else self._fit(method, held_out)

    def student(
        self, method: str, fitted: Classifier[Posterior], held_out: Tensor | None = None
    ) -> Classifier[Surrogate]:
        """What is scored and saved in place of `fitted`, the fit of these same arguments."""
        rows, common = self.rows.take(self._kept(method, held_out)), self.common(method)
        columns = common.all()[None] if rows.y.shape[1] == 1 else common
        return Classifier(teach(fitted.posterior, rows, columns, self.seed), fitted.sharpness)

    def common(self, method: str) -> Tensor:
        """Whether each class has enough items, among the rows that `method` learns from, to hide each one."""
        kept = self._kept(method, None)
        items, classes = self.items[kept], class_indicators(self.rows.y[kept]).bool()
        return torch.tensor([len(items[own].unique()) >= FEWEST_ROWS for own in classes.T])

    def is_exact(self, method: str) -> bool:
        return int(self._kept(method, None).sum()) <= self._exact_rows

    @cached_property
    def _gold_only(self) -> Classifier[Posterior]:
        return self._fit(GOLD_ONLY, None)

    def _kept(self, method: str, held_out: Tensor | None) -> Tensor:
        alone = method == GOLD_ONLY or (method == FUSED and not self.informative)
        kept = self.rows.gold.clone() if alone else torch.ones_like(self.rows.gold)
        if held_out is not None:
            kept &= ~torch.isin(self.rows.groups, self.rows.groups[held_out])
        return kept

    def _fit(self, method: str, held_out: Tensor | None) -> Classifier[Posterior]:
        kept = self._kept(method, held_out)
        apart, gold = kept & self._apart, self.rows.take(kept & self.rows.gold)
        kernel = self._kernel(method, apart)
        posterior = self._posterior(method, kernel, apart)
        sharpness = fit_sharpness(left_out(posterior, gold), gold.y, _SHARPNESS_SPREAD[method])
        if not torch.equal(apart, kept):
            posterior = self._posterior(method, kernel, kept)
        return Classifier(posterior, sharpness)

    def _seen(self, method: str, chosen: Tensor) -> FusionRows:
        """The baselines see one source."""
        rows = self.rows.take(chosen)
        return rows if method == FUSED else replace(rows, gold=torch.zeros_like(rows.gold))

    @cached_property
    def _summary(self) -> Posterior:
        bulk = self.rows.take(self._bulk)
        kernel = self._tune(bulk, ONE_SOURCE, CHEAP)
        return low_rank_posterior(kernel, bulk, bulk.sample(self._rank, self.seed))

    def _kernel(self, method: str, chosen: Tensor) -> Kernel:
        if method == GOLD_ONLY or not self._staged:
            start, settings = (with_gap(ONE_SOURCE), CHEAP + GAP) if method == FUSED else (ONE_SOURCE, CHEAP)
            return self._tune(self._seen(method, chosen), start, settings)
        summary = self._summary
        if method == POOLED:
            return summary.kernel
        gold = self.rows.take(chosen & self.rows.gold).sample(_JOINT_ROWS, self.seed)
        columns = _tuning_columns(gold)
        given = replace(summary, weights=summary.weights[columns], reduction=summary.reduction[columns])
        evidence = ExactEvidence(replace(gold, y=gold.y[:, columns]), given)
        return Search(evidence, with_gap(summary.kernel), GAP).with_restarts(self.seed)

    def _tune(self, rows: FusionRows, start: Kernel, settings: Sequence[KernelField]) -> Kernel:
        """Restarts on a sample, and then one climb on many more rows."""

        def sample(count: int) -> FusionRows:
            some = rows.sample(count, self.seed)
            return replace(some, y=some.y[:, _tuning_columns(some)])

        kernel = Search(ExactEvidence(sample(_RESTART_ROWS)), start, settings).with_restarts(self.seed)
        if len(rows) <= _RESTART_ROWS:
            return kernel
        many = sample(_TUNING_ROWS)
        if len(many) <= _EXACT_TUNING_ROWS:
            return Search(ExactEvidence(many), kernel, settings).refine()
        return Search(LowRankEvidence(many, rows.sample(self._rank, self.seed)), kernel, settings).refine()

    def _posterior(self, method: str, kernel: Kernel, chosen: Tensor) -> Posterior:
        rest = chosen & ~self._bulk
        if chosen.sum() <= self._exact_rows:
            return exact_posterior(kernel, self._seen(method, chosen))
        if self._staged and method != GOLD_ONLY and rest.sum() <= self._exact_rows:
            return exact_posterior(kernel, self._seen(method, rest), self._summary)
        rows = self._seen(method, chosen)
        return low_rank_posterior(kernel, rows, rows.sample(2 * self._rank, self.seed))


def _as_gap(alone: Posterior) -> Posterior:
    """A posterior of one source as one of two, in which f_cheap has no part in f_gold."""
    own = alone.kernel
    kernel = replace(
        own,
        rho=0.0,
        gap_variance=own.cheap_variance,
        gap_length=own.cheap_length,
        gap_offset=own.cheap_offset,
    )
    return replace(alone, kernel=kernel, gold=torch.ones_like(alone.gold))


def _tuning_columns(rows: FusionRows) -> Tensor:
    """All classes share a kernel, so the commonest tune it: from 3 to 10 of them, as the rows' cost allows."""
    count = min(max(int(2.5e8 / len(rows) ** 3), 3), 10)
    return rows.y.sum(0).argsort(descending=True, stable=True)[:count]
