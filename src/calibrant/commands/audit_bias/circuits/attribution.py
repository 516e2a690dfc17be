"""Edge attribution patching (Syed et al. 2023), and its integrated gradients (Hanna et al. 2024)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.commands.audit_bias.circuits.decoder import Decoder
from calibrant.commands.audit_bias.circuits.patching import Recording, record

Metric = Callable[[Tensor], Tensor]
"""From a batch's embeddings, through the model, to one value for each row."""


@dataclass(frozen=True)
class Attribution:
    scores: Tensor
    """(rows, edges)."""
    gradients: Tensor
    """∂M/∂x_v, summed over the positions after the first: (destinations, rows, width)."""
    twins: list[Tensor]
    """The recording of the corrupted pass."""


class _Readers(Recording):
    """Also keeps, for each stage, the tensors whose gradients belong to that stage alone."""

    def __init__(self) -> None:
        super().__init__()
        self.streams: list[Tensor] = []
        self.own: dict[tuple[int, int], Tensor] = {}

    def reads(self, stage: int, stream: Tensor) -> Tensor:
        self.streams.append(stream)
        self.own[stage, 0] = stream.clone()  # The gradient of the stream itself holds every later reader too.
        return self.own[stage, 0]

    def projected(self, stage: int, part: int, output: Tensor) -> Tensor:
        self.own[stage, part] = output
        return output


def attribute(
    decoder: Decoder, clean: Tensor, corrupted: Tensor, metric: Metric, steps: int | None = None
) -> Attribution:
    """Score each edge for each row, from the embeddings of the clean and the corrupted prompts.

        s(u → v) = Σ_{position, dimension} (z'_u − z_u) · ∂M/∂x_v

    It is the first-order change in M when that edge alone is corrupted. With m `steps`, ∂M/∂x_v is averaged
    over the embeddings e' + (k/m)(e − e'), k = 0, …, m − 1, while z' − z stays as it is.
    """
    points = [clean] if steps is None else [corrupted.lerp(clean, k / steps) for k in range(steps)]
    other_end = record(decoder, corrupted if steps is None else clean)
    scores = clean.new_zeros(len(clean), len(decoder.graph))
    totals = clean.new_zeros(len(decoder.graph.destination_names), len(clean), clean.shape[-1])
    for step, point in enumerate(points):
        with torch.enable_grad(), decoder.tapped(readers := _Readers()):
            total = metric(point.detach().requires_grad_()).sum()
        gradients = torch.autograd.grad(total, list(readers.own.values()))
        if step == 0:
            ours, twins = (readers.outputs, other_end) if steps is None else (other_end, readers.outputs)
            changes = torch.cat(
                [decoder.contributions(stage, twins[stage] - ours[stage]) for stage in decoder.graph.stages]
            ).flatten(2)
        blocks, sums = [], []
        for (stage, part), gradient in zip(readers.own, gradients, strict=True):
            if stage in decoder.projections:
                each = decoder.pull_back(stage, part, readers.streams[stage], gradient)
            else:
                each = gradient[None]
            earlier = changes[: decoder.graph.sources(stage).stop]
            blocks.append(torch.einsum("vbn,ubn->bvu", each.flatten(2), earlier).flatten(1))
            sums.append(each[:, :, 1:].sum(2))
        scores += torch.cat(blocks, 1)
        totals += torch.cat(sums)
    return Attribution(scores / len(points), totals / len(points), twins)
