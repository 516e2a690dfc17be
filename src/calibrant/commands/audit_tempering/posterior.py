"""The tempered Laplace posterior N(ŵ, (λH + I/σ²)⁻¹), under the prior N(ŵ, σ²I)."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.commands.audit_tempering.subjects import Subject
from calibrant.methods.posterior.landscape import best_precision

_VALUES_AT_ONCE = 2**20


@dataclass(frozen=True)
class GridPoint:
    structure: str
    prior_variance: float
    tempering: float

    def divergence(self, subject: Subject) -> float:
        """KL(ρ‖π) = ½ Σ [1/(σ²p) − 1 + ln(σ²p)] over precision eigenvalues p. The two means are the same."""
        excess = self.tempering * self.prior_variance * _eigenvalues(subject, self.structure)
        return (excess.log1p() - excess / (1 + excess)).sum().item() / 2

    def shifts(self, subject: Subject, noise: list[Tensor]) -> list[Tensor]:
        """Each layer's draws of w − ŵ, from standard normal noise."""
        return [
            curvature.unrotate(z * (self.tempering * curvature.eigenvalues + 1 / self.prior_variance).rsqrt())
            for curvature, z in zip(subject.curvatures[self.structure], noise, strict=True)
        ]


def _eigenvalues(subject: Subject, structure: str) -> Tensor:
    return torch.cat([layer.eigenvalues.flatten() for layer in subject.curvatures[structure]]).double()


def evidence_variance(subject: Subject) -> float:
    """The variance of a zero-mean prior that maximises the Kronecker Laplace evidence at λ = 1."""
    norm = sum(layer.double().square().sum().item() for layer in subject.weights)
    return 1 / best_precision(_eigenvalues(subject, "kronecker"), lambda precision: -precision * norm)


def standard_noise(subject: Subject, draws: int, generator: torch.Generator) -> Iterator[list[Tensor]]:
    """Independent draws for every layer, a few at a time."""
    size = max(1, min(25, _VALUES_AT_ONCE // subject.size))
    for start in range(0, draws, size):
        count = min(size, draws - start)
        yield [torch.randn(count, *w.shape, generator=generator, dtype=w.dtype) for w in subject.weights]
