"""Which rule each of PyTorch's functions follows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from calibrant.methods.blocks import rules
from calibrant.methods.blocks.graph import (
    Attention,
    Move,
    Node,
    Norm,
    Pointwise,
    Product,
    Query,
    Slope,
    Unknown,
    Whole,
    width_of,
)
from calibrant.models.loading.weights import widened


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


UNCHANGED = _words(
    "contiguous clone detach data to type type_as float double half bfloat16 cpu cuda requires_grad "
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
)
ESCAPES = _words("numpy array tolist")
_RESHAPES = _words("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")
_MOVES = _RESHAPES | _words(
    "getitem transpose permute t T mT movedim moveaxis swapaxes expand expand_as repeat repeat_interleave "
    "narrow select index_select gather take_along_dim split split_with_sizes chunk unbind flip roll"
)
_POINTWISE = _words(
    "add radd sub rsub mul rmul div rdiv truediv rtruediv neg pow square sqrt rsqrt reciprocal exp expm1 log "
    "log1p abs sin cos erf clamp clip clamp_min clamp_max maximum minimum where masked_fill relu relu6 "
    "leaky_relu prelu elu selu celu gelu silu mish tanh sigmoid log_sigmoid softplus softsign tanhshrink "
    "hardtanh hardswish hardsigmoid threshold batch_norm"
)
# A transformer's widest states pass through these, and autograd's copies of them would cost more than the slope.
_BACKWARD = {"gelu": torch.ops.aten.gelu_backward, "silu": torch.ops.aten.silu_backward}

NodeOf = Callable[[Any], Node | None]


@dataclass(frozen=True)
class Call:
    """A function with its arguments. `name` has no underscores at either end."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def get(self, place: int, *keywords: str, default: Any = None) -> Any:
        if place < len(self.args):
            return self.args[place]
        return next((self.kwargs[keyword] for keyword in keywords if keyword in self.kwargs), default)

    @property
    def first(self) -> Any:
        return self.get(0, "input", "tensors")

    def operands(self) -> list[Tensor]:
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, Tensor)]

    def with_operands(self) -> Callable[[Sequence[Tensor]], Any]:
        """The same call on other tensors. It holds none of the present ones."""
        function, count, keywords = self.function, len(self.args), list(self.kwargs)
        blanks = [Tensor if isinstance(v, Tensor) else v for v in (*self.args, *self.kwargs.values())]

        def call(tensors: Sequence[Tensor]) -> Any:
            given = iter(tensors)
            values = [next(given) if value is Tensor else value for value in blanks]
            return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

        return call


def node_for(call: Call, result: Tensor, place: int | None, node_of: NodeOf) -> Node | None:
    """The node of a call's result, or None if there is no rule. `place` is its index among several results."""
    name, first = call.name, call.first
    if name in _POINTWISE and not (name == "batch_norm" and call.get(5, "training")):
        return _pointwise(call, result, node_of)
    if name in ("cat", "concat", "concatenate", "stack"):
        return _join(call, node_of)
    if name == "scaled_dot_product_attention":
        return _attention(call, node_of)
    if name in ("matmul", "mm", "bmm", "linear"):
        return _product(call, node_of)
    others = [] if name.endswith("_as") else call.operands()[1:]
    if (parent := node_of(first)) is None or any(map(node_of, others)):
        return None
    if name in _RESHAPES and width_of(first.shape) == width_of(result.shape):
        return parent
    if name in _MOVES:
        return Move([parent], [first.shape], _moving(call, result, place))
    if name in ("sum", "mean"):
        again, share = call.with_operands(), result.numel() / first.numel() if name == "mean" else 1
        return Whole([parent], [first.shape], lambda variance: widened(again([variance])) * share)
    if name in ("layer_norm", "rms_norm") and len(call.get(1, "normalized_shape")) == 1:
        centred = name == "layer_norm"
        eps = call.get(4, "eps", default=1e-5) if centred else call.get(3, "eps")
        eps = torch.finfo(first.dtype).eps if eps is None else eps
        return Norm(parent, first, call.get(2, "weight"), eps, centred)
    return None


def reads_only_a_shape(call: Call, node_of: NodeOf) -> bool:
    """Whether the uncertain tensor is a mere pattern for the result, as in zeros_like(x) or y.type_as(x)."""
    if call.name.startswith("new_") or call.name.endswith("_like"):
        return True
    return (call.name in UNCHANGED or call.name.endswith("_as")) and node_of(call.first) is None


def _moving(call: Call, result: Tensor, place: int | None) -> Callable[[Tensor], Tensor]:
    shape = result.shape
    if call.name in _RESHAPES:
        return lambda values: values.reshape(shape)
    again, others = call.with_operands(), call.operands()[1:]
    return lambda values: again([values, *others]) if place is None else again([values, *others])[place]


def _join(call: Call, node_of: NodeOf) -> Node:
    function, dim = call.function, call.get(1, "dim", "axis", default=0)
    parts = [(node_of(part), part.shape) for part in call.first]
    shapes = [None if node else shape for node, shape in parts]

    def join(*variances: Tensor) -> Tensor:
        given = iter(variances)
        return function([next(given) if s is None else variances[0].new_zeros(s) for s in shapes], dim)

    return Whole([node for node, _ in parts if node], [shape for node, shape in parts if node], join)


def _pointwise(call: Call, result: Tensor, node_of: NodeOf) -> Node:
    # A tensor with no dimensions may be on the CPU whatever the model's device, but not once it is expanded.
    operands = [operand.to(result.device) for operand in call.operands()]
    shape, again = result.shape, call.with_operands()
    nodes = {place: node for place, operand in enumerate(operands) if (node := node_of(operand))}
    for place, node in nodes.items():
        if operands[place].shape != shape:
            nodes[place] = Move([node], [operands[place].shape], lambda values: values.expand(shape))
    uncertain, plain = list(nodes), len(call.args) == 2 and not call.kwargs
    name, options = call.name, {key: value for key, value in call.kwargs.items() if key == "approximate"}
    numbers = [value for value in call.args if not isinstance(value, Tensor)]

    def of_sum(means: list[Tensor], query: Query) -> list[Slope]:
        return [1.0] * len(uncertain)

    def of_product(means: list[Tensor], query: Query) -> list[Slope]:
        return numbers or [widened(query.take(means[1 - place].expand(shape))) for place in uncertain]

    def by_kernel(means: list[Tensor], query: Query) -> list[Slope]:
        mean = widened(query.take(means[0]))
        return [_BACKWARD[name](torch.ones_like(mean), mean, **options)]

    def by_autograd(means: list[Tensor], query: Query) -> list[Slope]:
        with torch.inference_mode(False), torch.enable_grad():
            wide = (widened(m) if m.is_floating_point() else m for m in means)
            copies = [m.expand(shape if p in uncertain else m.shape).clone() for p, m in enumerate(wide)]
            leaves = [copies[place].requires_grad_() for place in uncertain]
            found = torch.autograd.grad(again([copies[0].clone(), *copies[1:]]).sum(), leaves)
        # The root of 0 has no finite slope. There the variance counts for nothing.
        return [query.take(slope).nan_to_num(0, 0, 0) for slope in found]

    adds, multiplies = plain and name in ("add", "radd"), plain and name in ("mul", "rmul")
    slopes = of_sum if adds else of_product if multiplies else by_kernel if name in _BACKWARD else by_autograd
    node = Pointwise(list(nodes.values()), [] if adds else operands, slopes, multiplies)
    if name == "masked_fill":  # as of the options that a question lacks
        node.logits = nodes.get(0)
    return node


def _product(call: Call, node_of: NodeOf) -> Node | None:
    left, right, *bias = call.operands()
    of_left, of_right = node_of(left), node_of(right)
    if of_left is not None and of_right is None and right.ndim == 2 and not any(map(node_of, bias)):
        return Product([of_left], [right if call.name == "linear" else right.T])
    fixed = of_left is None or (isinstance(of_left, Unknown) and of_left.operation == "softmax")
    if call.name == "linear" or of_right is None or not fixed or min(left.ndim, right.ndim) < 3:
        return None
    if left.shape[:-2].numel() > right.shape[:-2].numel():
        return None
    return Attention(of_right, right, left.shape[-2], [left], lambda m, at: widened(m[0][..., at, :]))


def _attention(call: Call, node_of: NodeOf) -> Node | None:
    query, key, value = call.get(0, "query"), call.get(1, "key"), call.get(2, "value")
    mask, causal, scale = call.get(3, "attn_mask"), bool(call.get(5, "is_causal")), call.get(6, "scale")
    if (parent := node_of(value)) is None or value.ndim < 3:
        return None
    groups = query.shape[-3] // value.shape[-3]

    def repeated(heads: Tensor) -> Tensor:
        return heads if groups == 1 else heads.repeat_interleave(groups, -3)

    def weights(means: list[Tensor], positions: Tensor) -> Tensor:
        given = None if mask is None else means[2]
        keys = repeated(widened(means[1]))
        return rules.attention_weights(widened(means[0]), keys, given, causal, scale, positions)

    if groups > 1:
        parent = Move([parent], [value.shape], repeated)
    means = [query, key] + ([] if mask is None else [mask])
    return Attention(parent, repeated(value), query.shape[-2], means, weights)
