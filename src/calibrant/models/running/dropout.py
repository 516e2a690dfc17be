"""Dropout of every kind, with masks that depend on where a value is and never on its batch."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode

from calibrant.core.errors import NotApplicable

_ELEMENTS = (F.dropout, torch.dropout, torch.dropout_, F.alpha_dropout)
_CHANNELS = (F.dropout1d, F.dropout2d, F.dropout3d, F.feature_alpha_dropout)
_ALPHA = (F.alpha_dropout, F.feature_alpha_dropout)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_SELU_FLOOR = -1.7580993408473766
_RANDOM = frozenset(
    {"rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm", "multinomial"}
    | {"bernoulli", "bernoulli_", "normal", "normal_", "uniform_", "exponential_", "gumbel_softmax"}
)
_LOW = 2**32 - 1


class FixedDropout(TorchFunctionMode):
    """Replaces torch's dropout for one forward pass of `rows` rows.

    Call sites are numbered as they are reached. `row_axes` gives the axis that holds the rows at each, or
    None where there is none; the default is the first. With `force`, dropout is on even in eval mode.
    """

    def __init__(
        self, seed: int, draw: int, rows: int, row_axes: Mapping[int, int | None], *, force: bool = False
    ) -> None:
        super().__init__()
        self._key, self._rows, self._row_axes, self._force = f"{seed}/{draw}", rows, row_axes, force
        self.shapes: list[torch.Size] = []
        self.last: tuple[float, Tensor] | None = None
        """With `force`: the rate and the output of the latest element-wise dropout."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ELEMENTS or func in _CHANNELS:
            return self._dropout(func, *args, **kwargs)
        if func is F.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            return self._opened(F.multi_head_attention_forward)(*args, **kwargs)
        if func in _RECURRENT:
            return self._recurrent(func, *args)
        if func is F.batch_norm and args[1] is not None:
            return func(*args, **kwargs | {"training": False})
        if func is torch.rand and args in (([],), ((),)):  # LayerDrop's coin: keep every layer
            return torch.ones(())
        if getattr(func, "__name__", "") in _RANDOM:
            raise NotApplicable(
                f"The model draws noise of its own with {func.__name__}, which cannot be made repeatable."
            )
        return func(*args, **kwargs)

    def _opened(self, func: Any) -> Callable[..., Any]:
        """A mode sees no calls inside a function that it intercepted, so rebind the two names that matter."""
        names = {
            "dropout": lambda *args, **kwargs: self._dropout(F.dropout, *args, **kwargs),
            "scaled_dot_product_attention": self._attention,
        }
        return FunctionType(func.__code__, func.__globals__ | names, argdefs=func.__defaults__)

    def _dropout(
        self,
        func: Any,
        input: Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
        train: bool = True,
    ) -> Tensor:
        if p == 0 or not (self._force or (training and train)):
            return input
        keep = self._keep(input, p, channels=func in _CHANNELS)
        if func in _ALPHA and p < 1:  # Klambauer et al. (2017): keeps zero mean and unit variance
            scale = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
            output = scale * (torch.where(keep, input, _SELU_FLOOR) - p * _SELU_FLOOR)
        else:
            output = input * keep.to(input.dtype)
            output *= 1 / (1 - p) if p < 1 else 0
        if self._force:
            self.last = (p, output.clone()) if func not in _ALPHA and func not in _CHANNELS else None
        return input.copy_(output) if inplace or func is torch.dropout_ else output

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """dropout(softmax(QKᵀ·scale + mask)) V, written out because the fused kernel draws its own masks."""
        if dropout_p == 0:
            return F.scaled_dot_product_attention(
                query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
            )
        if enable_gqa:
            key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
        wide = torch.promote_types(query.dtype, torch.float32)
        scores = query.to(wide) @ key.to(wide).mT
        scores *= query.shape[-1] ** -0.5 if scale is None else scale
        if is_causal:
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores.masked_fill_(~attn_mask, -math.inf)
        elif attn_mask is not None:
            scores += attn_mask
        weights = scores.softmax(-1).masked_fill_(scores.amax(-1, keepdim=True) == -math.inf, 0)
        return self._dropout(F.dropout, weights, dropout_p).to(value.dtype) @ value

    def _recurrent(self, func: Any, state: Tensor, *args: Any) -> tuple[Tensor, ...]:
        """Run a stacked RNN one layer at a time, to reach the dropout between its layers."""
        packed = isinstance(args[0], Tensor) and not args[0].is_floating_point()
        sizes, (initial, weights, bias, layers, p, _, two_way, *layout) = args[:packed], args[packed:]
        if p == 0:
            return func(state, *args)
        finals, per_layer, directions = [], len(weights) // layers, 1 + two_way
        for layer in range(layers):
            if layer and packed:
                padded, lengths = rnn.pad_packed_sequence(rnn.PackedSequence(state, *sizes))
                state = rnn.pack_padded_sequence(self._dropout(F.dropout, padded, p), lengths).data
            elif layer:
                state = self._dropout(F.dropout, state, p)
            own = slice(layer * directions, (layer + 1) * directions)
            start = initial[own] if isinstance(initial, Tensor) else tuple(part[own] for part in initial)
            own_weights = weights[layer * per_layer : (layer + 1) * per_layer]
            state, *final = func(state, *sizes, start, own_weights, bias, 1, 0.0, False, two_way, *layout)
            finals.append(final)
        return state, *(torch.cat(parts) for parts in zip(*finals, strict=True))

    def _keep(self, input: Tensor, p: float, *, channels: bool) -> Tensor:
        """A mask that broadcasts to `input`, the same for every row."""
        site = len(self.shapes)
        self.shapes.append(input.shape)
        shape, repeats = list(input.shape), [1] * input.ndim
        if channels:
            shape[2:] = [1] * len(shape[2:])
        axis = self._row_axes.get(site, 0)
        if axis is not None and axis < input.ndim and shape[axis] % self._rows == 0:
            shape[axis] //= self._rows
            repeats[axis] = self._rows if shape[axis] > 1 else 1  # rows and heads may share an axis
        bits = hash_positions(f"{self._key}/{site}", shape, input.device)
        return (bits >= round(p * 2**32)).repeat(repeats)


def hash_positions(key: str, shape: Sequence[int], device: torch.device) -> Tensor:
    """Uniform 32-bit integers, each a function of the key and its own coordinates, whatever the shape."""
    bits = torch.tensor(int.from_bytes(hashlib.sha256(key.encode()).digest()[:4]), device=device)
    for size in shape:
        bits = bits[..., None] ^ (torch.arange(1, size + 1, device=device) * 0x9E3779B1 & _LOW)
        for _ in range(2):  # a multiply-xorshift mixer whose products fit in int64
            bits.bitwise_xor_(bits >> 16).mul_(0x45D9F3B).bitwise_and_(_LOW)
        bits ^= bits >> 16
    return bits


def row_axes(two: Sequence[torch.Size], three: Sequence[torch.Size]) -> dict[int, int | None]:
    """Each site's row axis, from its shapes in batches of two and of three copies of a row."""
    return {
        site: next((axis for axis, (m, n) in enumerate(zip(a, b, strict=False)) if m != n), None)
        for site, (a, b) in enumerate(zip(two, three, strict=False))
    }


@contextmanager
def dropout_on(model: nn.Module) -> Iterator[None]:
    """Put in train mode each module that may hold dropout. Normalisation and stochastic depth stay off."""
    for module in model.modules():
        kind, leaf = type(module), not any(module.children())
        if kind.__module__.startswith("torch.nn."):
            module.training = any(word in kind.__name__ for word in ("Dropout", "Attention", "Transformer"))
        else:
            stays_off = leaf and any(
                word in kind.__name__ for word in ("Norm", "DropPath", "StochasticDepth")
            )
            module.training = not (
                stays_off or isinstance(module, nn.modules.batchnorm._NormBase | nn.RNNBase)
            )
    try:
        yield
    finally:
        for module in model.modules():
            module.training = False
