"""The weights that a tempered posterior covers: the head, or every affine layer of a small network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.core.encoded import Encoded
from calibrant.core.errors import InputError
from calibrant.core.likelihood import Likelihood
from calibrant.methods.gauss_newton import add_squared_gradients, hessian_root_product
from calibrant.methods.posterior.curvature import Curvature, Diagonal, fit_curvature, gram, kronecker
from calibrant.methods.posterior.energy import head_logits
from calibrant.models.internals.affine import AffineLayers

_MOST_WEIGHTS = 500_000
Forward = Callable[[Sequence[Tensor]], Tensor]
"""From each layer's (draws, outputs, inputs) shifts to (draws, rows, width) logits."""


@dataclass(frozen=True)
class Subject:
    """Each layer's trained `weights`, and its summed Gauss-Newton matrix in each structure."""

    weights: list[Tensor]
    curvatures: dict[str, list[Curvature]]
    forward_on: Callable[[Encoded], Forward]

    @property
    def size(self) -> int:
        return sum(layer.numel() for layer in self.weights)


def _structures(diagonals: list[Curvature], factors: list[Curvature]) -> dict[str, list[Curvature]]:
    mean = torch.cat([layer.eigenvalues.flatten() for layer in diagonals]).mean().item()
    isotropic: list[Curvature] = [Diagonal(torch.full_like(layer.eigenvalues, mean)) for layer in diagonals]
    return {"isotropic": isotropic, "diagonal": diagonals, "kronecker": factors}


def head_subject(likelihood: Likelihood, head: Tensor, train: Encoded) -> Subject:
    def forward_on(rows: Encoded) -> Forward:
        design = rows.design()
        return lambda shifts: rows.logits + head_logits(design, shifts[0]).transpose(0, 1)

    design = train.design()
    diagonal = fit_curvature("diagonal", likelihood, design, train.logits)
    factors = fit_curvature("kronecker", likelihood, design, train.logits)
    return Subject([head], _structures([diagonal], [factors]), forward_on)


def check_network(network: AffineLayers) -> None:
    size = sum(layer.weight.numel() for layer in network.layers)
    if not 0 < size <= _MOST_WEIGHTS:
        raise InputError(
            f"--weights all is for small networks, with up to {_MOST_WEIGHTS:,} weights in linear and convolution "
            f"layers. This one has {size:,}. Use --weights head."
        )


def network_subject(
    likelihood: Likelihood, network: AffineLayers, train: Encoded, narrow: Callable[[Tensor], Tensor]
) -> Subject:
    """One backward pass for each output gives the exact diagonal and the Kronecker factors.

    With a layer's input a and the gradient g at its output, along each column of √Λ, the factors are Σggᵀ and
    the mean of aaᵀ, over rows and positions. `narrow` is the linear map from the model's outputs to the task's.
    """
    weights = network.weights()
    diagonals = [torch.zeros_like(layer) for layer in weights]
    outputs = [torch.zeros(len(layer), len(layer)).double() for layer in weights]
    inputs = [torch.zeros(len(layer.T), len(layer.T)).double() for layer in weights]
    positions = [0] * len(weights)
    assert train.inputs is not None
    for _, batch in network.batches(train.inputs):
        trace = network.trace(batch)
        logits, widen = narrow(trace.logits), narrow(torch.eye(trace.logits.shape[1]).to(trace.logits)).T
        for column in hessian_root_product(likelihood, logits, torch.eye(len(widen)).to(logits)[:, None]):
            for index, (g, a) in enumerate(zip(trace.backward(column @ widen), trace.inputs, strict=True)):
                outputs[index] += gram(g.flatten(0, 1))
                add_squared_gradients(diagonals[index], g, a)
        for index, a in enumerate(trace.inputs):
            inputs[index] += gram(a.flatten(0, 1))
            positions[index] += a.shape[0] * a.shape[1]

    def forward_on(rows: Encoded) -> Forward:
        assert rows.inputs is not None
        batches = network.batches(rows.inputs)
        return lambda shifts: narrow(
            torch.stack([network.logits(batches, one) for one in zip(*shifts, strict=True)])
        )

    factors = [
        kronecker(g, a / max(count, 1), w)
        for g, a, count, w in zip(outputs, inputs, positions, weights, strict=True)
    ]
    return Subject(weights, _structures([Diagonal(layer) for layer in diagonals], list(factors)), forward_on)
