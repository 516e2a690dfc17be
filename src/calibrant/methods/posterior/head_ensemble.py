"""An anchored ensemble of heads (Pearce et al. 2020)."""

from dataclasses import dataclass, replace

import torch

from calibrant.methods.posterior.energy import Energy
from calibrant.methods.posterior.refits import Refits
from calibrant.methods.sharpness import antithetic_normal


@dataclass(frozen=True, kw_only=True)
class HeadEnsemble(Refits):
    """Each member's prior is centred on its own draw from the prior, so members differ where rows are silent."""

    def perturb(self, energy: Energy, generator: torch.Generator) -> Energy:
        noise = antithetic_normal(self.members, energy.centre.shape, generator, energy.centre)
        return replace(energy, centre=energy.centre + noise * energy.precision**-0.5)
