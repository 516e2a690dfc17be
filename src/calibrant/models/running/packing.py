"""A few rows times a large matrix, where reading the matrix costs as much as the arithmetic."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional as F

Product = Callable[[Tensor], Tensor]


def packed(weight: Tensor, bias: Tensor) -> Product:
    """x ↦ x Wᵀ + b in float32, from a copy of W in the layout that a plain product would make anew each time.

    The copy is in float16 if no value changes by that. The rows and the sums are in float32 either way. Some
    processors and builds of torch lack these operations, so each is tried on a row first.
    """
    for way in (_halved, _reordered) if torch.equal(weight.half().float(), weight) else (_reordered,):
        with suppress(AttributeError, RuntimeError):
            (product := way(weight, bias))(weight[:1])
            return product
    return lambda rows: F.linear(rows, weight, bias)


def _halved(weight: Tensor, bias: Tensor) -> Product:
    operations = torch.ops.quantized
    held, multiply = operations.linear_prepack_fp16(weight, bias), operations.linear_dynamic_fp16.default
    return lambda rows: multiply(rows, held)


def _reordered(weight: Tensor, bias: Tensor) -> Product:
    operations = torch.ops.mkldnn
    held, multiply = operations._reorder_linear_weight(weight, 16), operations._linear_pointwise.default
    return lambda rows: multiply(rows, held, bias, "none", [], "")
