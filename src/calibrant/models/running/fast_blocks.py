"""The blocks of BERT and its relatives, computed on a CPU with fewer passes over memory.

The arithmetic is the block's own. The savings are that the wide tensors reuse one buffer, that each residual is
the term a product accumulates into, and that the keys' bias is left out, since a softmax ignores it. For a
few tokens, the products read packed weights instead.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calibrant.models.running.packing import packed

_FEW_TOKENS = 256
_LEAST_PACKED = 2**16  # weights in one layer. Fewer stay in the processor's cache.
_MOST_PACKED = 2**27  # weights in all blocks. Packing copies them, which a larger model may have no room for.
# Query, key, value, output, first norm, expansion, contraction, second norm.
_BERT = attrgetter(
    *("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
    *("attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT = attrgetter(
    *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
_KINDS = (*[nn.Linear] * 4, nn.LayerNorm, nn.Linear, nn.Linear, nn.LayerNorm)
# Only classes whose code is known: a few short rows could not reveal, say, a sliding window.
_PARTS = {
    "BertLayer": _BERT,
    "CamembertLayer": _BERT,
    "ElectraLayer": _BERT,
    "RobertaLayer": _BERT,
    "XLMRobertaLayer": _BERT,
    "TransformerBlock": _DISTILBERT,
}


class FastBlocks:
    """Stands in for a private model's blocks where it can. Not for use from several threads, or with gradients."""

    def __init__(self, model: Any, twin: "FastBlocks | None" = None) -> None:
        """`twin` stands in for a model with the same weights, and shares its packed copy of them."""
        self._blocks = [block for block in model.modules() if _is_known(block)] if _is_plain(model) else []
        self._heads = model.config.num_attention_heads if self._blocks else 0
        self._buffer = torch.empty(0)
        # Found once: for one short text, a walk through the modules costs as much as a block.
        self._parts = [_PARTS[type(block).__name__](block) for block in self._blocks]
        self._inner = [list(block.modules())[1:] for block in self._blocks]
        self._packed: list[_Packed] = twin._packed if twin else [_Packed(parts) for parts in self._parts]
        sizes = [part.weight.numel() for parts in self._parts for part in parts]
        self._few = (
            _FEW_TOKENS if max(sizes, default=0) >= _LEAST_PACKED and sum(sizes) <= _MOST_PACKED else 0
        )

    def __bool__(self) -> bool:
        return bool(self._blocks)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Hooks on a block still fire. A block with a hook inside it runs its own code."""
        for index, block in enumerate(self._blocks):
            if not _is_hooked(self._inner[index]):
                vars(block)["forward"] = partial(self._forward, index)
        try:
            yield
        finally:
            for block in self._blocks:
                vars(block).pop("forward", None)

    def _forward(
        self, index: int, hidden_states: Tensor, attention_mask: Any = None, *_: Any, **__: Any
    ) -> Tensor:
        rows, tokens, width = hidden_states.shape
        if rows * tokens <= self._few:
            return self._packed[index].forward(hidden_states, attention_mask, self._heads)
        query, key, value, output, first_norm, expand, contract, second_norm = self._parts[index]
        state = hidden_states.reshape(-1, width)
        projected = self._scratch(3, *state.shape)
        torch.addmm(query.bias, state, query.weight.T, out=projected[0])
        torch.mm(state, key.weight.T, out=projected[1])
        torch.addmm(value.bias, state, value.weight.T, out=projected[2])
        queries, keys, values = projected.view(3, rows, tokens, self._heads, -1).transpose(2, 3)
        mixed = F.scaled_dot_product_attention(queries, keys, values, attention_mask)
        mixed = mixed.transpose(1, 2).reshape_as(state)
        state = first_norm(torch.add(state, output.bias, out=projected[0]).addmm_(mixed, output.weight.T))
        wide = torch.mm(state, expand.weight.T, out=self._scratch(len(state), expand.out_features))
        torch.ops.aten.gelu_(wide.add_(expand.bias))
        return second_norm(state.add_(contract.bias).addmm_(wide, contract.weight.T)).view_as(hidden_states)

    def _scratch(self, *shape: int) -> Tensor:
        """Fresh memory of this size costs a page fault for each 4 kB."""
        size = torch.Size(shape).numel()
        if len(self._buffer) < size:
            self._buffer = torch.empty(size, dtype=torch.float32, device="cpu")
        return self._buffer[:size].view(shape)


class _Packed:
    """One block for a few tokens. Its weights are packed when it first runs."""

    def __init__(self, parts: Any) -> None:
        self._parts = parts

    @cached_property
    def _steps(self) -> Any:
        *inputs, output, first_norm, expand, contract, second_norm = self._parts
        project = packed(
            *(torch.cat([getattr(part, name) for part in inputs]) for name in ("weight", "bias"))
        )
        return (
            project,
            *(packed(part.weight, part.bias) for part in (output, expand, contract)),
            *(
                (norm.normalized_shape, norm.weight, norm.bias, norm.eps)
                for norm in (first_norm, second_norm)
            ),
        )

    def forward(self, state: Tensor, mask: Tensor | None, heads: int) -> Tensor:
        project, output, expand, contract, first_norm, second_norm = self._steps
        queries, keys, values = project(state).view(*state.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)
        state = torch.layer_norm(output(mixed).add_(state), *first_norm)
        return torch.layer_norm(contract(F.gelu(expand(state))).add_(state), *second_norm)


def _is_plain(model: Any) -> bool:
    config = getattr(model, "config", None)
    return (
        getattr(config, "_attn_implementation", None) == "sdpa"
        and getattr(config, "hidden_act", getattr(config, "activation", None)) == "gelu"
        and not getattr(config, "is_decoder", False)
        and all(weight.dtype == torch.float32 and weight.is_cpu for weight in model.parameters())
    )


def _is_known(block: nn.Module) -> bool:
    """An adapter, a quantised layer or a patched `forward` leaves the block to its own code."""
    try:
        parts = _PARTS[type(block).__name__](block)
    except (KeyError, AttributeError):
        return False
    return (
        tuple(map(type, parts)) == _KINDS
        and all(part.bias is not None for part in parts)
        and _is_unpatched(block)
    )


def is_stock(model: nn.Module) -> bool:
    """Whether a pass runs only the code of Transformers and torch."""
    return _is_unpatched(model) and not _is_hooked(model.modules())


def _is_unpatched(module: nn.Module) -> bool:
    return all(
        type(inner).__module__.startswith(("transformers.", "torch.")) and "forward" not in vars(inner)
        for inner in module.modules()
    )


def _is_hooked(modules: Iterable[nn.Module]) -> bool:
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)
