"""Labelled rows of two fidelities, and the co-kriging covariance between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.core.records import Record


@dataclass(frozen=True)
class FusionRows:
    """Scaled features `x`, (rows, size), and 0/1 targets `y`, (rows, width), both float64 on the CPU.

    `gold` marks the trusted rows. An item with both kinds of label is two rows. Rows with the same value in
    `groups` are duplicates or relatives.
    """

    x: Tensor
    y: Tensor
    gold: Tensor
    groups: Tensor

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: Tensor) -> "FusionRows":
        return FusionRows(self.x[rows], self.y[rows], self.gold[rows], self.groups[rows])

    def sample(self, count: int, seed: int) -> "FusionRows":
        """At most `count` random rows, shared evenly between the two sources as far as each can supply."""
        if len(self) <= count:
            return self
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        gold = self.gold[order]
        turn = torch.where(gold, gold.cumsum(0), (~gold).cumsum(0))
        return self.take(order[turn.argsort(stable=True)[:count]])

    def unrelated(self) -> Tensor:
        """Whether each row is a cheap one that shares its group with no gold row."""
        return ~torch.isin(self.groups, self.groups[self.gold])


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return (a @ b.T).mul_(-2).add_(a.square().sum(1)[:, None]).add_(b.square().sum(1)).clamp_min_(0)


@dataclass(frozen=True)
class Waves(Record, tag="fusion-waves"):
    """Random Fourier features (Rahimi and Recht, 2007), whose products approximate an RBF kernel."""

    frequencies: Tensor
    phases: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return (x @ self.frequencies.double() + self.phases).cos_() * math.sqrt(2 / len(self.phases))

    @staticmethod
    def drawn(size: int, lengths: Sequence[float], generator: torch.Generator) -> "Waves":
        """One wave for each of `lengths`, over `size` features. They read no row."""
        frequencies = torch.randn(size, len(lengths), generator=generator) / torch.tensor(lengths)
        return Waves(frequencies, torch.rand(len(lengths), generator=generator) * 2 * math.pi)


@dataclass(frozen=True)
class Kernel(Record, tag="fusion-kernel"):
    """f_gold = ρ·f_cheap + δ, for independent Gaussian processes f_cheap and δ, the gap.

    Each has the covariance variance·exp(−‖x − x′‖² / (2·length²)) + offset. The offset lets a class be rare.
    The defaults make the sources one process. Values are tensors only while they are being tuned.
    """

    cheap_variance: float | Tensor
    cheap_length: float | Tensor
    cheap_offset: float = 0.0
    rho: float | Tensor = 1.0
    gap_variance: float | Tensor = 0.0
    gap_length: float | Tensor = 1.0
    gap_offset: float = 0.0

    def loading(self, gold: Tensor) -> Tensor:
        """How much of f_cheap is in each row's latent value."""
        return gold.double() * self.rho + (~gold).double()

    def cheap(self, distances: Tensor) -> Tensor:
        return (distances * (-0.5 / self.cheap_length**2)).exp_() * self.cheap_variance + self.cheap_offset

    def gap(self, distances: Tensor) -> Tensor:
        return (distances * (-0.5 / self.gap_length**2)).exp_() * self.gap_variance + self.gap_offset

    def between(self, distances: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """[[k_cheap, ρ·k_cheap], [ρ·k_cheap, ρ²·k_cheap + k_gap]]. `left` and `right` mark the gold rows."""
        covariance = self.cheap(distances)
        if not (left.any() or right.any()):
            return covariance
        covariance = covariance * self.loading(left)[:, None] * self.loading(right)
        both = left.nonzero(), right.nonzero()[:, 0]
        return covariance.index_put_(both, self.gap(distances[both]), accumulate=True)

    def variance(self, gold: Tensor) -> Tensor:
        zero = torch.zeros(1, dtype=torch.float64)
        return self.loading(gold).square() * self.cheap(zero) + gold * self.gap(zero)
