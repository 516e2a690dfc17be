"""Watch a model's own forward pass, and note each operation that an uncertain value passes through."""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from calibrant.methods.blocks.graph import EVERY, Attention, Linear, Node, Norm, Unknown
from calibrant.methods.blocks.operations import ESCAPES, UNCHANGED, Call, node_for, reads_only_a_shape
from calibrant.methods.blocks.rules import LinearRule
from calibrant.models.internals.interior import replacing_forward
from calibrant.models.loading.weights import widened

_IN_PLACE = {f"__i{name}__": name for name in ("add", "sub", "mul", "div", "truediv", "pow")}


class Tracer(TorchFunctionMode):
    """One pass of `model`, whose linear layers have these `rules`. The pass itself is not changed.

    `uncertain` holds the layers where variance starts. With `settle`, each attention layer computes all that
    lies below it at once, which bounds the memory. Without it the whole graph is kept, and nothing is computed.
    """

    def __init__(
        self,
        model: nn.Module,
        rules: Mapping[nn.Module, LinearRule],
        uncertain: set[nn.Module],
        *,
        settle: bool,
    ) -> None:
        super().__init__()
        self._model, self._rules, self._uncertain, self._settle = model, rules, uncertain, settle
        self._nodes = WeakIdKeyDictionary()
        self._alive: weakref.WeakSet[Node] = weakref.WeakSet()
        self._following = False

    def node_of(self, value: Any) -> Node | None:
        return self._nodes.get(value) if isinstance(value, Tensor) else None

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._model.modules():
                rule = self._linear if module in self._rules else self._rms if _is_rms_norm(module) else None
                if rule is not None:
                    stack.enter_context(replacing_forward(module, partial(rule, module, module.forward)))
            stack.enter_context(self)
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        following, self._following = self._following, False
        try:
            yield
        finally:
            self._following = following

    def _note(self, result: Tensor, node: Node) -> None:
        self._nodes[result] = node
        self._alive.add(node)
        self._following = True

    def _linear(self, module: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        x = args[0] if args else next(iter(kwargs.values()))
        with self.paused():
            result = forward(*args, **kwargs)
        if (parent := self.node_of(x)) is not None or module in self._uncertain:
            self._note(result, Linear(self._rules[module], [parent] if parent else [], x))
        return result

    def _rms(self, module: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Transformers writes RMSNorm out in simple operations, whose results are far from independent."""
        if kwargs or len(args) != 1 or (parent := self.node_of(x := args[0])) is None:
            return forward(*args, **kwargs)
        eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        with self.paused():
            if isinstance(eps, float) and (gain := _rms_gain(forward, x, eps)) is not None:
                self._note(result := forward(x), Norm(parent, x, gain, eps, centred=False))
                return result
        return forward(x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._following:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        call = Call(_IN_PLACE.get(name, name.strip("_")), func, args, kwargs)
        uncertain = any(map(self.node_of, _arguments(call)))
        if call.name not in UNCHANGED and (target := _written(name, call)) is not None:
            return self._in_place(call, target, uncertain)
        result = func(*args, **kwargs)
        if not uncertain or reads_only_a_shape(call, self.node_of):
            return result
        if call.name in ESCAPES:
            raise self._unknown(call.name).refusal()
        several = isinstance(result, tuple | list)
        for place, part in enumerate(result if several else [result]):
            if isinstance(part, Tensor) and (part.is_floating_point() or part.is_complex()) and part.numel():
                self._follow(call, part, place if several else None)
        return result

    def _follow(self, call: Call, result: Tensor, place: int | None) -> None:
        parent = self.node_of(call.first)
        if call.name == "scaled_dot_product_attention" and not self.node_of(call.get(2, "value")):
            return  # Queries and keys count by their means alone.
        if call.name in ("matmul", "bmm") and _is_softmax(parent) and not self.node_of(call.operands()[1]):
            return
        node = parent if call.name in UNCHANGED else node_for(call, result, place, self.node_of)
        if node is None:
            node = self._unknown(call.name)
            node.logits = parent if call.name == "log_softmax" else None
        if self._settle and isinstance(node, Attention) and result.ndim > 3:
            node.incoming(EVERY)
        self._note(result, node)

    def _in_place(self, call: Call, target: Tensor, uncertain: bool) -> Any:
        """Nodes that still need the old values get a copy. Other views of the memory lose their rule."""
        memory = target.untyped_storage()

        def shares(tensor: Tensor) -> bool:
            return tensor.untyped_storage().data_ptr() == memory.data_ptr()

        for node in self._alive:
            node.means = [mean.clone() if shares(mean) else mean for mean in node.means]
        views = [tensor for tensor in self._nodes if tensor is not target and shares(tensor)]
        if not uncertain and not views:
            return call.function(*call.args, **call.kwargs)
        if target.nbytes < memory.nbytes():
            raise self._unknown(f"{call.name} in place, on part of a tensor").refusal()
        before = target.clone()
        if (old := self.node_of(target)) is not None:
            self._nodes[before] = old
        result = call.function(*call.args, **call.kwargs)
        if "out" in call.kwargs:
            self._note(target, self._unknown(f"{call.name} with out="))
        elif uncertain:
            self._follow(
                replace(call, args=tuple(before if a is target else a for a in call.args)), target, None
            )
        for view in views:
            self._note(view, self._unknown(f"{call.name} in place, on a view of a tensor that is read later"))
        return result

    def _unknown(self, operation: str) -> Unknown:
        """Named after the innermost layer that is running."""
        names, frame = {module: name for name, module in self._model.named_modules()}, inspect.currentframe()
        while frame is not None:
            module = frame.f_locals.get("self") if frame.f_code.co_name == "_call_impl" else None
            if isinstance(module, nn.Module) and names.get(module):
                return Unknown(operation, f"the layer {names[module]} ({type(module).__name__})")
            frame = frame.f_back
        return Unknown(operation, f"the forward of {type(self._model).__name__}")


def _arguments(call: Call) -> Iterator[Any]:
    for value in (*call.args, *call.kwargs.values()):
        yield from value if isinstance(value, tuple | list) else (value,)


def _written(name: str, call: Call) -> Tensor | None:
    """The tensor that a call overwrites, if any."""
    in_place = name in _IN_PLACE or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    target = call.first if in_place or call.kwargs.get("inplace") else call.kwargs.get("out")
    return target if isinstance(target, Tensor) else None


def _is_softmax(node: Node | None) -> bool:
    return isinstance(node, Unknown) and node.operation == "softmax"


def _is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("RMSNorm", "T5LayerNorm")) and type(module) is not nn.RMSNorm


def _rms_gain(forward: Callable[[Tensor], Tensor], like: Tensor, eps: float) -> Tensor | None:
    """γ, however the layer stores it, or None if the layer does not compute γx/√(mean x² + ε) after all."""
    probes = torch.stack([torch.ones(like.shape[-1]), torch.linspace(1, 3, like.shape[-1])]).to(like)
    unit = widened(probes) * (widened(probes).square().mean(1, keepdim=True) + eps).rsqrt()
    gain, again = forward(probes) / unit
    return gain if torch.allclose(gain, again, rtol=0.05) else None
