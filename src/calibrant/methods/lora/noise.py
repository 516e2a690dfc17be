"""TFB's noise on an adapter's weights, and the two ablations of it (Shi et al. 2024, arXiv 2412.05723)."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from calibrant.core.encoded import Inputs, Runner
from calibrant.core.records import Record
from calibrant.models.adapters.lora import AdapterLayer, adapter_layers, adding, by_row
from calibrant.models.running.batching import Batch
from calibrant.models.running.dropout import hash_positions

SHAPES = ("low-rank", "full-rank", "constant")
_NEGLIGIBLE = 1e-5  # of the largest singular value: below it, float32 weights do not fix a direction


@dataclass(frozen=True)
class AdapterNoise(Record, tag="adapter-noise"):
    """`draws` draws of Gaussian weight noise, in opposite pairs. `shape` is one of SHAPES.

    A draw is the same for every row. With `per_token` each position has its own, as under flipout. `layer`
    is the index of the only adapter layer to perturb, if not all.
    """

    sigma: float
    draws: int
    seed: int
    shape: str = "low-rank"
    per_token: bool = False
    layer: int | None = None

    def logits(self, inputs: Inputs, runner: Runner | None) -> Tensor:
        """(draws, rows, width)."""
        assert runner is not None
        with runner.interior(inputs) as inside:
            layers = adapter_layers(inside.module)
            layers = layers if self.layer is None else [layers[self.layer]]
            spreads = [spread(layer, self.shape) for layer in layers]

            def perturb(draw: int, batch: Batch) -> AbstractContextManager[None]:
                def extra(index: int, x: Tensor) -> Tensor:
                    return self._output(x, len(batch), layers[index], spreads[index], draw, index)

                return adding(layers, extra)

            return inside.draws(inputs, [layer.module for layer in layers], self.draws, perturb)

    def _output(
        self, x: Tensor, rows: int, layer: AdapterLayer, matrix: Tensor | None, draw: int, index: int
    ) -> Tensor:
        """σMEx. If each token has its own E, then Ex has the law of ‖x‖ε for a standard normal ε."""
        key, size = f"tfb/{self.seed}/{draw // 2}/{index}", len(layer.b if matrix is None else layer.a)
        if self.per_token:
            norms = by_row(x, rows).norm(dim=-1, keepdim=True)
            mixed = (norms * fixed_normal(key, (norms.shape[1], size), x)).reshape(*x.shape[:-1], size)
        else:
            mixed = F.linear(x, fixed_normal(key, (size, x.shape[-1]), x))
        mixed = mixed * (-self.sigma if draw % 2 else self.sigma)
        return mixed if matrix is None else F.linear(mixed, matrix)


def directions(layer: AdapterLayer) -> Tensor:
    """D, (outputs, rank), such that TFB's weight noise is sσDE, with E standard normal and (rank, inputs).

    With the thin SVD B = U diag(d) Vᵀ, TFB gives row i of VᵀA the deviation σ/dᵢ, which is the noise sσUE.
    D = UVᵀ has the same law, DDᵀ = UUᵀ, and does not depend on the signs that an SVD picks. Directions with
    dᵢ ≈ 0 are dropped.
    """
    u, d, vt = torch.linalg.svd(layer.b.cpu().double(), full_matrices=False)
    kept = d > _NEGLIGIBLE * d[0]
    return (u[:, kept] @ vt[kept]).to(layer.b)


def spread(layer: AdapterLayer, shape: str) -> Tensor | None:
    """M, such that the weight noise is σME. None stands for the identity: noise on every entry of W."""
    if shape == "full-rank":
        return None
    return layer.scale * (directions(layer) if shape == "low-rank" else layer.b)


def unit_variance(layer: AdapterLayer, shape: str) -> float:
    """tr Cov(ΔW) at σ = 1."""
    matrix = spread(layer, shape)
    return layer.a.shape[1] * (len(layer.b) if matrix is None else matrix.square().sum().item())


def signal(layer: AdapterLayer) -> float:
    """‖sBA‖², without forming BA."""
    return layer.scale**2 * ((layer.b.T @ layer.b) * (layer.a @ layer.a.T)).sum().item()


def fixed_uniform(key: str, shape: Sequence[int], like: Tensor) -> Tensor:
    """Values in (0, 1), each a function of the key and its own coordinates, whatever the shape or device."""
    bits = hash_positions(key, shape, like.device)
    return ((bits >> 9).to(like.dtype) + 0.5) / 2**23


def fixed_normal(key: str, shape: Sequence[int], like: Tensor) -> Tensor:
    return math.sqrt(2) * (2 * fixed_uniform(key, shape, like) - 1).erfinv()
