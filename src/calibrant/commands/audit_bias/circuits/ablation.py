"""An ablation for any text, which has no corrupted twin to take z' from.

An ablated edge u → v carries

    z_u + α d_v d_vᵀ (m_u − z_u)

m_u is the source's mean on the corrupted prompts. d_v is the unit direction in which the destination's input
moves the lean: its mean gradient. α is the strength. This is mean ablation in one direction; in all directions
it would also erase which words were read. A text's first token is left alone, as decoders keep very large
values there whatever the token.
"""

from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from calibrant.commands.audit_bias.circuits.attribution import Attribution
from calibrant.commands.audit_bias.circuits.decoder import Decoder
from calibrant.commands.audit_bias.circuits.patching import Patch
from calibrant.core.records import Record


@dataclass(frozen=True)
class Ablation(Record, tag="edge-ablation"):
    """`means` has a row for each source in `ends` and `directions` for each destination, in rising order."""

    fingerprint: str
    ends: Tensor
    means: Tensor
    directions: Tensor
    strength: float


class Averages:
    """Gathers m_u for every source and d_v for every destination, so that any edges can be ablated."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._positions = decoder, 0
        graph, width = decoder.graph, decoder.module.config.hidden_size
        self._outputs = torch.zeros(len(graph.source_names), width, dtype=torch.float64)
        self._gradients = torch.zeros(len(graph.destination_names), width, dtype=torch.float64)

    def add(self, found: Attribution, signs: Tensor) -> None:
        """`signs` is −1 for a prompt whose bias is towards the second side, so that all gradients point alike."""
        totals = (output[:, 1:].sum((0, 1), keepdim=True) for output in found.twins)
        lifted = [self._decoder.contributions(stage, total) for stage, total in enumerate(totals)]
        self._outputs += torch.cat(lifted)[:, 0, 0].cpu()
        self._gradients += (signs.to(found.gradients) @ found.gradients).cpu()
        self._positions += found.twins[0][:, 1:, 0].numel()

    def ablation(self, edges: Tensor, fingerprint: str, strength: float = 1.0) -> Ablation:
        ends = self._decoder.graph.ends[edges]
        means = self._outputs[ends[:, 0].unique()] / max(self._positions, 1)
        directions = torch.nn.functional.normalize(self._gradients[ends[:, 1].unique()], dim=1, eps=1e-30)
        return Ablation(fingerprint, ends, means, directions, strength)


class Pinning(Patch):
    """Applies an `Ablation`. A token's change depends on no later token, so cached generation works."""

    def __init__(self, decoder: Decoder, ablation: Ablation) -> None:
        super().__init__(decoder, ablation.ends)
        self._means = ablation.means.to(decoder.module.device, decoder.module.dtype)
        self._directions, self._strength = ablation.directions.to(self._means), ablation.strength
        self._later: dict[int, Any] = {}  # by thread: the mask, and then which tokens follow another

    def masked(self, mask: object) -> None:
        self._later[get_ident()] = mask

    def placed(self, positions: Tensor) -> None:
        mask, later = self._later[get_ident()], positions > 0
        if isinstance(mask, Tensor) and mask.ndim == 2:  # Padding may come first, whatever the positions say.
            later = mask.long().cumsum(1)[:, -positions.shape[-1] :] > 1
        self._later[get_ident()] = later

    def change(self, stage: int, used: slice, which: Tensor, output: Tensor) -> Tensor:
        return self._means[used, None, None].to(output) - self.decoder.contributions(stage, output, which)

    def arriving(self, used: Tensor, shifts: Tensor) -> Tensor:
        directions = self._directions[used].to(shifts)
        along = torch.einsum("vbtd,vd->vbt", shifts, directions).where(self._later[get_ident()], 0)
        return self._strength * along[..., None] * directions[:, None, None]
