"""Patch a set A of edges: x_v += Σ_{(u, v) ∈ A} (z'_u − z_u), with z_u from the patched pass itself."""

from dataclasses import dataclass
from threading import get_ident

import torch
from torch import Tensor

from calibrant.commands.audit_bias.circuits.decoder import Decoder, PassHooks


class Recording(PassHooks):
    """Keeps the output of every stage's sources."""

    def __init__(self) -> None:
        self.outputs: list[Tensor] = []

    def wrote(self, stage: int, output: Tensor) -> None:
        self.outputs.append(output.detach())


@torch.no_grad()
def record(decoder: Decoder, embeddings: Tensor) -> list[Tensor]:
    with decoder.tapped(recording := Recording()):
        decoder.states(embeddings)
    return recording.outputs


@dataclass
class _Pass:
    changes: Tensor
    """z' − z of each source that is used: (sources, rows, positions, width)."""
    stream: Tensor


class Patch(PassHooks):
    """`ends` holds the source and destination of each edge. A subclass says what z' is.

    Only the sources and destinations of those edges are computed apart, so a small set costs little.
    """

    def __init__(self, decoder: Decoder, ends: Tensor) -> None:
        self.decoder = decoder
        sources, columns = ends[:, 0].unique(return_inverse=True)
        self._count, destinations = len(sources), ends[:, 1].unique()
        self._passes: dict[int, _Pass] = {}  # by thread
        self._writers: dict[int, tuple[slice, Tensor]] = {}
        self._readers: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}
        for stage in decoder.graph.stages:
            writers = decoder.graph.sources(stage)
            used = slice(*(int((sources < bound).sum()) for bound in (writers.start, writers.stop)))
            if used.stop > used.start:
                self._writers[stage] = used, sources[used] - writers.start
            parts = len(decoder.projections.get(stage, [None]))
            for part, readers in enumerate(torch.tensor(decoder.graph.destinations(stage)).chunk(parts)):
                if (entering := torch.isin(ends[:, 1], readers)).any():
                    which, rows = (ends[entering, 1] - readers[0]).unique(return_inverse=True)
                    links = torch.zeros(len(which), used.stop)
                    links[rows, columns[entering]] = 1
                    places = torch.searchsorted(destinations, which + readers[0])
                    self._readers[stage, part] = which, links, places

    def change(self, stage: int, used: slice, which: Tensor, output: Tensor) -> Tensor:
        """z' − z for numbers `used` of the patch's sources, which are numbers `which` of those before `stage`."""
        raise NotImplementedError

    def arriving(self, used: Tensor, shifts: Tensor) -> Tensor:
        """The part of the summed changes that reaches numbers `used` of the patch's destinations."""
        return shifts

    def wrote(self, stage: int, output: Tensor) -> None:
        if stage == 0:
            self._passes[get_ident()] = _Pass(output.new_empty(self._count, *output.shape), output)
        if stage in self._writers:
            used, which = self._writers[stage]
            self._passes[get_ident()].changes[used] = self.change(stage, used, which, output)

    def reads(self, stage: int, stream: Tensor) -> Tensor:
        self._passes[get_ident()].stream = stream
        if stage not in self.decoder.projections and (stage, 0) in self._readers:
            stream = stream + self._shifts(stage, 0)[0]
        if stage == self.decoder.graph.stages[-1]:
            del self._passes[get_ident()]
        return stream

    def projected(self, stage: int, part: int, output: Tensor) -> Tensor:
        if (stage, part) not in self._readers:
            return output
        which = self._readers[stage, part][0].to(output.device)
        streams = self._passes[get_ident()].stream + self._shifts(stage, part)
        patched = self.decoder.project(stage, part, which, streams).movedim(0, 2)
        heads = output.unflatten(-1, (-1, patched.shape[-1]))
        return heads.index_copy(2, which, patched.to(output.dtype)).flatten(2)

    def _shifts(self, stage: int, part: int) -> Tensor:
        """What each patched destination gets on top of the stream: (destinations, rows, positions, width)."""
        changes, (_, links, used) = self._passes[get_ident()].changes, self._readers[stage, part]
        return self.arriving(used, torch.tensordot(links.to(changes), changes[: links.shape[1]], 1))


class PairedPatch(Patch):
    """z' is what the source wrote for the corrupted twin, whose recording is `twin`."""

    twin: list[Tensor]

    def change(self, stage: int, used: slice, which: Tensor, output: Tensor) -> Tensor:
        return self.decoder.contributions(stage, self.twin[stage] - output, which)
