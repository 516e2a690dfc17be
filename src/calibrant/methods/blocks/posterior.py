"""A Gaussian posterior over some linear layers, centred on their weights and independent between layers."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calibrant.core.records import Record
from calibrant.methods.posterior.curvature import coarsen


@dataclass(frozen=True)
class LayerPosterior(Record, tag="layer-posterior"):
    """ΔW = U_out (√spectrum ∘ E) U_inᵀ with E standard normal, on the rows `outputs` of one layer's matrix.

    A basis of None is the identity, and with neither the posterior is diagonal. If `spectrum` has one column
    more than the layer has inputs, the matrix ends in the bias. `index` counts the model's linear layers,
    since libraries rename them between versions.
    """

    index: int
    outputs: Tensor
    spectrum: Tensor
    output_basis: Tensor | None = None
    input_basis: Tensor | None = None

    def scaled(self, factor: float) -> "LayerPosterior":
        return replace(self, spectrum=self.spectrum * factor)

    def shareable(self, rows: int) -> "LayerPosterior":
        """For a curvature from so many distinct `rows`: without the axes that would span them exactly.

        That is so if a factor's rank falls well short of its size, as when the head reads one token of each row.
        """
        spectrum, bases = self.spectrum, [self.input_basis, self.output_basis]
        for side, basis in enumerate(bases):
            values = spectrum.sum(0)
            if basis is not None and (rank := int((values > 1e-6 * values[-1]).sum())) < len(basis) - 2:
                spectrum, bases[side] = coarsen(spectrum, basis, max(rank, rows))
            spectrum = spectrum.T
        return replace(self, spectrum=spectrum.contiguous(), input_basis=bases[0], output_basis=bases[1])

    def draw(self, generator: torch.Generator, like: Tensor) -> Tensor:
        """One ΔW, on the device of `like`. The noise is drawn on the CPU, so that every device gets the same."""
        shift = (torch.randn(self.spectrum.shape, generator=generator) * self.spectrum.sqrt()).to(like)
        if self.input_basis is not None:
            shift = shift @ self.input_basis.to(like).T
        return shift if self.output_basis is None else self.output_basis.to(like) @ shift
