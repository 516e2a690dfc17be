"""What ablating edges does to the bias of held-out prompts. Intervals resample whole subjects."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calibrant.commands.audit_bias.circuits.bench import PromptBench
from calibrant.commands.audit_bias.circuits.graph import greedy_circuit, prune, strongest
from calibrant.commands.audit_bias.circuits.patching import PairedPatch
from calibrant.metrics.bootstrap import Bootstrap, ratio

RESAMPLES = 2000


def carriers(scores: Tensor, top: int) -> Tensor:
    """Of the `top` strongest edges, those whose corruption lowers the bias. The others work against it."""
    edges = strongest(scores, top)
    return edges[scores[edges] < 0]


def random_edges(edges: int, count: int, draws: int, seed: int) -> list[Tensor]:
    rng = np.random.default_rng(seed)
    return [torch.from_numpy(rng.choice(edges, count, replace=False)) for _ in range(draws)]


def effect(
    before: np.ndarray, after: np.ndarray, random: Sequence[np.ndarray], subjects: np.ndarray, seed: int
) -> dict[str, Any]:
    """From each prompt's bias. The interval of `random` resamples the draws too.

    `ratio` divides the size of the change by the mean size of the draws' changes, so that they cannot cancel.
    """
    bootstrap = Bootstrap(subjects, seed, RESAMPLES)
    start, end = bootstrap.mean(before), bootstrap.mean(after)
    draws = np.stack([*map(bootstrap.mean, random)])
    picks = np.random.default_rng([seed, 1]).integers(len(draws), size=draws.shape)
    picks[:, 0] = np.arange(len(draws))
    resampled = np.take_along_axis(draws, picks, 0)
    found = {
        "before": start,
        "after": end,
        "random": resampled.mean(0),
        "change": end - start,
        "ratio": ratio(np.abs(end - start), np.abs(resampled - start).mean(0)),
    }
    estimates = {name: bootstrap.statistic(values).estimate() for name, values in found.items()}
    return estimates | {"random_draws": draws[:, 0]}


def faithfulness(bench: PromptBench, scores: Tensor, top: int, corrupted: Tensor) -> dict[str, Any]:
    """(M_circuit − M_corrupt) / (M_clean − M_corrupt), with every edge outside the greedy circuit corrupted."""
    graph = bench.decoder.graph
    circuit = prune(graph, greedy_circuit(graph, scores, top))
    outside = torch.ones(len(graph), dtype=torch.bool).index_fill(0, circuit, False)
    readings = bench.read(PairedPatch(bench.decoder, graph.ends[outside])), bench.clean
    alone, whole = ((bench.sums(reading - corrupted) * bench.weights).sum().numpy() for reading in readings)
    return {"edges": len(circuit), "faithfulness": ratio(alone, whole)}
