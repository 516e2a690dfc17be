"""Describe the top edges: what they are, where they lie, and how far two sets of them agree."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calibrant.commands.audit_bias.circuits.graph import Graph, jaccard, strongest
from calibrant.metrics.bootstrap import TAILS, Estimate

_PAIRS = 100


@dataclass(frozen=True)
class Circuit:
    """The top `edges` of some prompts. `stability` is the overlap of two resamples of their subjects:
    its mean, and the range that 95% of such pairs fall in.
    """

    name: str
    edges: Tensor
    scores: Tensor
    stability: Estimate

    @staticmethod
    def of(name: str, scores: Tensor, subjects: np.ndarray, top: int, seed: int) -> "Circuit":
        """`scores` has a row for each prompt."""
        names, members = np.unique(subjects, return_inverse=True)
        stability, overlaps = Estimate(value=None, low=None, high=None), list[float]()
        if len(names) > 1:
            shares = np.full(len(names), 1 / len(names))
            counts = np.random.default_rng(seed).multinomial(len(names), shares, 2 * _PAIRS)[:, members]
            for chunk in torch.from_numpy(counts).to(scores).split(20):
                found = [strongest(total, top) for total in chunk @ scores]
                overlaps += map(jaccard, found[::2], found[1::2])
            low, high = np.quantile(overlaps, TAILS).tolist()
            stability = Estimate(value=float(np.mean(overlaps)), low=low, high=high)
        edges = strongest(mean := scores.mean(0), top)
        return Circuit(name, edges, mean[edges], stability)

    def describe(self, graph: Graph) -> list[dict[str, Any]]:
        ends, depths = graph.ends[self.edges].tolist(), graph.layers_of(self.edges).tolist()
        return [
            {
                "source": graph.source_names[source],
                "destination": graph.destination_names[destination],
                "source_layer": layers[0],
                "destination_layer": layers[1],
                "score": score,
            }
            for (source, destination), layers, score in zip(ends, depths, self.scores.tolist(), strict=True)
        ]


def overlap(first: Circuit, second: Circuit) -> dict[str, Any]:
    """Their Jaccard index, beside the stability of the less stable one."""
    return {
        "first": first.name,
        "second": second.name,
        "jaccard": jaccard(first.edges, second.edges),
        "same_setting": min(first.stability, second.stability, key=lambda found: found["value"] or 0),
    }


def concentration(graph: Graph, edges: Tensor) -> list[dict[str, Any]]:
    """How many of these edges leave and enter each layer, and its share of their ends and of all edges' ends."""

    def counts(some: Tensor) -> Tensor:
        ends = graph.layers_of(some).T + 1
        return torch.stack([end.bincount(minlength=graph.layers + 2) for end in ends], 1)

    top, every = counts(edges).tolist(), counts(torch.arange(len(graph))).tolist()
    return [
        {
            "layer": name,
            "leaving": top[place][0],
            "entering": top[place][1],
            "share": sum(top[place]) / max(2 * len(edges), 1),
            "share_of_all": sum(every[place]) / (2 * len(graph)),
        }
        for place, name in enumerate(["input", *map(str, range(graph.layers)), "logits"])
    ]
