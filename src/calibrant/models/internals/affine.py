"""A network's linear and convolution layers, each as one (outputs, inputs + 1) matrix with the bias last.

Perturbations are added to the layers' outputs by hooks, so the weights, which the user shares, never change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calibrant.core.encoded import Inputs
from calibrant.models.internals.interior import Interior, hooked
from calibrant.models.running.batching import Batch
from calibrant.models.running.network import Network

Layer = nn.Linear | nn.Conv2d


@dataclass(frozen=True)
class AffineGradients:
    """One batch. `inputs` and each result of `backward` hold a (rows, positions, size) tensor for each layer."""

    logits: Tensor
    inputs: list[Tensor]
    backward: Callable[[Tensor], list[Tensor]]


class AffineLayers:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.layers: list[Layer] = [part for part in network.module.modules() if _supported(part)]

    def weights(self) -> list[Tensor]:
        parts = (
            [layer.weight.flatten(1), *([] if layer.bias is None else [layer.bias[:, None]])]
            for layer in self.layers
        )
        return [torch.cat(part, 1).detach().cpu().to(self._network.output_dtype) for part in parts]

    def batches(self, inputs: Inputs) -> list[tuple[Tensor, Batch]]:
        return list(Interior(self._network).batches(inputs))

    def logits(self, batches: Sequence[tuple[Tensor, Batch]], shifts: Sequence[Tensor]) -> Tensor:
        """The logits of all rows, in order, with `shifts` added to the layers' matrices."""

        def add(index: int, layer: Layer, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            shift = shifts[index].to(output)
            weight, bias = (shift, None) if layer.bias is None else (shift[:, :-1], shift[:, -1])
            if isinstance(layer, nn.Linear):
                return output + F.linear(inputs[0], weight, bias)
            kernel = weight.reshape(layer.weight.shape)
            return output + F.conv2d(inputs[0], kernel, bias, layer.stride, layer.padding, layer.dilation)

        with hooked(self.layers, add):
            logits = torch.cat([self._network.logits(batch).cpu() for _, batch in batches])
        order = torch.cat([index for index, _ in batches]).argsort()
        return logits[order].to(self._network.output_dtype)

    def trace(self, batch: Batch) -> AffineGradients:
        """A layer that runs twice has the positions of both calls, and one that never runs has none."""
        calls: list[tuple[int, Tensor, Tensor]] = []
        dtype = self._network.output_dtype

        def tap(index: int, layer: Layer, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            handle = torch.zeros_like(output, requires_grad=True)
            calls.append((index, _patches(layer, inputs[0].detach()).to("cpu", dtype, copy=True), handle))
            return output + handle

        with hooked(self.layers, tap), torch.enable_grad():
            logits = self._network.logits(batch, differentiable=True)

        def by_layer(parts: Sequence[Tensor], side: int) -> list[Tensor]:
            found = [[torch.zeros(len(batch), 0, _shape(layer)[side], dtype=dtype)] for layer in self.layers]
            for (index, _, _), part in zip(calls, parts, strict=True):
                found[index].append(part.reshape(len(batch), -1, part.shape[-1]))
            return [torch.cat(pieces, 1) for pieces in found]

        def backward(direction: Tensor) -> list[Tensor]:
            handles = [handle for _, _, handle in calls]
            found = torch.autograd.grad(
                logits, handles, direction.to(logits), retain_graph=True, materialize_grads=True
            )
            channels_last = (
                gradient.flatten(2).mT if isinstance(self.layers[index], nn.Conv2d) else gradient
                for (index, _, _), gradient in zip(calls, found, strict=True)
            )
            return by_layer([gradient.to("cpu", dtype) for gradient in channels_last], 0)

        return AffineGradients(
            logits.detach().to("cpu", dtype), by_layer([patches for _, patches, _ in calls], 1), backward
        )


def _supported(part: nn.Module) -> bool:
    if type(part) is nn.Conv2d:
        return part.groups == 1 and part.padding_mode == "zeros" and not isinstance(part.padding, str)
    return type(part) is nn.Linear


def _shape(layer: Layer) -> tuple[int, int]:
    return len(layer.weight), layer.weight[0].numel() + (layer.bias is not None)


def _patches(layer: Layer, inputs: Tensor) -> Tensor:
    if isinstance(layer, nn.Conv2d):
        assert not isinstance(layer.padding, str)
        inputs = F.unfold(inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT
    return inputs if layer.bias is None else F.pad(inputs, (0, 1), value=1)
