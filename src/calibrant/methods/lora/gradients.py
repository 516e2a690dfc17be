"""What the gradient of each adapter matrix is made of, for each row of a batch.

A and B are read as two linear layers. The gradient of either is Σ_t wide_t narrow_tᵀ over a row's positions t,
which is (size, rank): for A, wide is its input x and narrow is sBᵀg; for B, wide is g and narrow is sAx. Here g
is the gradient at the adapter layer's output.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from calibrant.models.adapters.lora import AdapterLayer, adding, by_row
from calibrant.models.internals.interior import Interior
from calibrant.models.running.batching import Batch


class AdapterGradients:
    """One forward pass. Its graph starts at the first adapter layer, so nothing below is differentiated."""

    def __init__(self, inside: Interior, layers: Sequence[AdapterLayer], batch: Batch) -> None:
        self._layers, self._rows = layers, len(batch)
        self._owners: list[int] = []
        self._handles: list[Tensor] = []
        inputs = []

        def tap(index: int, x: Tensor) -> Tensor:
            self._owners.append(index)
            self._handles.append(x.new_zeros(*x.shape[:-1], len(layers[index].b), requires_grad=True))
            inputs.append(x.detach().clone())
            return self._handles[-1]

        with adding(layers, tap):
            self._logits = inside.logits(batch, differentiable=True)
        self.logits = self._logits.detach().cpu()
        self.inputs = self._by_layer(inputs, [layer.a for layer in layers])
        """x for each layer, (rows, positions, size)."""

    def backward(self, direction: Tensor) -> list[Tensor]:
        """g for each layer: the gradient of Σ direction∘logits. It is exactly 0 at padding."""
        found = torch.autograd.grad(
            self._logits, self._handles, direction.to(self._logits), retain_graph=True, materialize_grads=True
        )
        return self._by_layer(found, [layer.b.T for layer in self._layers])

    def jacobians(self) -> list[Tensor]:
        """Each logit's gradient, (rows, width, size, rank), for A and then B of each layer in turn."""
        narrow = [x @ layer.a.T * layer.scale for x, layer in zip(self.inputs, self._layers, strict=True)]
        columns = []
        for unit in torch.eye(self.logits.shape[1]):
            columns.append(column := list[Tensor]())
            gradients = self.backward(unit.expand_as(self.logits))
            for layer, x, h, g in zip(self._layers, self.inputs, narrow, gradients, strict=True):
                column += x.mT @ (g @ layer.b * layer.scale), g.mT @ h
        return [torch.stack(matrices, 1) for matrices in zip(*columns, strict=True)]

    def _by_layer(self, parts: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
        """A layer that runs twice has the positions of both calls, and one that never runs has none."""
        found = [[matrix.new_zeros(self._rows, 0, matrix.shape[1])] for matrix in like]
        for index, part in zip(self._owners, parts, strict=True):
            found[index].append(by_row(part, self._rows))
        return [torch.cat(pieces, 1) for pieces in found]
