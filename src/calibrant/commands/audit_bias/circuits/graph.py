"""The edges of a decoder's residual stream, and ways to choose among them.

Sources write to the stream: the input embedding, each head and each MLP. Destinations read it: each head's
query, key and value, each MLP, and the logits. An edge joins a source to each later destination.
"""

import heapq
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Graph:
    """Nodes are numbered in the order that they run, and edges by destination and then by source.

    Stage 2l is the attention of layer l, stage 2l + 1 is its MLP, and the last stage is the logits. A stage
    reads the stream just after the writer of the same number: the input, heads, an MLP, heads, and so on.
    """

    layers: int
    heads: int

    @property
    def stages(self) -> range:
        return range(2 * self.layers + 1)

    def sources(self, stage: int) -> range:
        """Those that write just before this stage."""
        stop = 1 + stage // 2 * (self.heads + 1) + stage % 2 * self.heads
        return range(stop - (self.heads if stage % 2 else 1), stop)

    def destinations(self, stage: int) -> range:
        start = stage // 2 * (3 * self.heads + 1) + stage % 2 * 3 * self.heads
        return range(start, start + (1 if stage % 2 or stage == 2 * self.layers else 3 * self.heads))

    @cached_property
    def ends(self) -> Tensor:
        """The source and the destination of each edge: (edges, 2)."""
        sides = ((self.destinations(stage), range(self.sources(stage).stop)) for stage in self.stages)
        return torch.cat([torch.cartesian_prod(*map(torch.tensor, pair)) for pair in sides]).flip(1)

    def __len__(self) -> int:
        return len(self.ends)

    @cached_property
    def source_names(self) -> list[str]:
        parts = [*(f"head{head}" for head in range(self.heads)), "mlp"]
        return ["input", *(f"L{layer}.{part}" for layer in range(self.layers) for part in parts)]

    @cached_property
    def destination_names(self) -> list[str]:
        parts = [*(f"head{head}.{kind}" for kind in "qkv" for head in range(self.heads)), "mlp"]
        return [*(f"L{layer}.{part}" for layer in range(self.layers) for part in parts), "logits"]

    def layers_of(self, edges: Tensor) -> Tensor:
        """The layer of each end, (edges, 2). The input is layer −1, and the logits follow the last layer."""
        source, destination = self.ends[edges].T
        return torch.stack([(source - 1) // (self.heads + 1), destination // (3 * self.heads + 1)], 1)

    @cached_property
    def nodes(self) -> Tensor:
        """Like `ends`, with each destination numbered as the source that it feeds. The logits come last."""
        source, destination = self.ends.T
        layer, part = destination // (3 * self.heads + 1), destination % (3 * self.heads + 1)
        part = torch.where(part == 3 * self.heads, self.heads, part % self.heads)
        return torch.stack([source, 1 + layer * (self.heads + 1) + part], 1)


def strongest(scores: Tensor, count: int) -> Tensor:
    """The `count` edges of largest |score|, largest first. An edge that scores 0 is never chosen."""
    sizes, edges = scores.abs().topk(min(count, len(scores)))
    return edges[sizes > 0]


def greedy_circuit(graph: Graph, scores: Tensor, count: int) -> Tensor:
    """Start from the logits, and keep adding the strongest edge into a node that is already included."""
    source, node = graph.nodes.T
    frontier: list[tuple[float, int]] = []
    included: set[int] = set()
    chosen: list[int] = []
    newest = len(graph.source_names)
    while len(chosen) < count:
        if newest not in included:
            included.add(newest)
            entering = (node == newest).nonzero()[:, 0]
            frontier += zip((-scores[entering].abs()).tolist(), entering.tolist(), strict=True)
            heapq.heapify(frontier)
        if not frontier:
            break
        chosen.append(heapq.heappop(frontier)[1])
        newest = int(source[chosen[-1]])
    return torch.tensor(chosen, dtype=torch.long)


def prune(graph: Graph, edges: Tensor) -> Tensor:
    """Drop the nodes that nothing enters or nothing leaves, until every edge lies between input and logits."""
    while True:
        source, node = graph.nodes[edges].T
        entered = (source == 0) | torch.isin(source, node)
        left = (node == len(graph.source_names)) | torch.isin(node, source)
        if (entered & left).all():
            return edges
        edges = edges[entered & left]


def jaccard(first: Tensor, second: Tensor) -> float:
    """The share of the edges in either set that are in both. NaN if both are empty."""
    both = int(torch.isin(first, second).sum())
    either = len(first) + len(second) - both
    return both / either if either else float("nan")
