"""Families of Transformers models in which a row's result would depend on its batch, and what prevents it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from calibrant.models.loading.huggingface import is_pretrained

_PAD_THEMSELVES = {"big_bird", "bigbird_pegasus", "led", "longformer", "reformer"}
_POOL_END_TOKEN = {"bart", "bigbird_pegasus", "mbart", "mt5", "mvp", "plbart", "t5", "umt5"}
_DISGUISED = -2


class Family:
    """What the models inside `module` need. `module` is a private copy."""

    def __init__(self, module: nn.Module) -> None:
        models: list[Any] = [part for part in module.modules() if is_pretrained(part)]
        configs = [model.config for model in models]
        self.pads_itself = any(config.model_type in _PAD_THEMSELVES for config in configs)
        """Whether it pads its states on the right, to a multiple of its window."""
        self.pads_left = any(c.model_type == "xlnet" and c.summary_type != "first" for c in configs)
        """Whether it pools its last position, be that a token or padding."""
        self._sparse = [
            model
            for model, config in zip(models, configs, strict=True)
            if hasattr(model, "set_attention_type") and config.attention_type == "block_sparse"
        ]
        limits = [_most_for_full_attention(model.config) for model in self._sparse]
        self.most_padded = min([sys.maxsize, *limits, *(n for c in configs for n in _short_rope_lengths(c))])
        """A longer batch is computed in another way, so no row may be padded beyond this."""
        self._end_token: int | None = None
        self._embeddings: list[nn.Module] = []
        if (
            hasattr(module, "classification_head")
            and module in models
            and configs[0].model_type in _POOL_END_TOKEN
        ):
            self._end_token, words = configs[0].eos_token_id, configs[0].vocab_size
            self._embeddings = [m for m in module.modules() if getattr(m, "num_embeddings", 0) == words]

    def choose_attention(self, tokens: int) -> None:
        """After one short batch, BigBird would keep full attention for good."""
        for model in self._sparse:
            kind = "block_sparse" if tokens > _most_for_full_attention(model.config) else "original_full"
            with torch.random.fork_rng([]):  # It draws weights for new layers, and drops them.
                model.set_attention_type(kind)

    @contextmanager
    def one_end_token(self, tensors: Mapping[str, Tensor]) -> Iterator[Mapping[str, Tensor]]:
        """BART and T5 pool a row's last end token, and mix up the rows of a batch unless all have equally many.

        So the earlier ones have another id everywhere but in the embeddings.
        """
        if self._end_token is None or "input_ids" not in tensors:
            yield tensors
            return
        ids, end = tensors["input_ids"], self._end_token
        ends = ids == end
        earlier = ends & (ends.cumsum(1) < ends.sum(1, keepdim=True))

        def restore(_: nn.Module, args: tuple[Any, ...]) -> Any:
            if args and isinstance(args[0], Tensor):
                return args[0].masked_fill(args[0] == _DISGUISED, end), *args[1:]
            return None

        with ExitStack() as hooks:
            for embedding in self._embeddings:
                hooks.enter_context(embedding.register_forward_pre_hook(restore, prepend=True))
            yield {**tensors, "input_ids": ids.masked_fill(earlier, _DISGUISED)}


def _most_for_full_attention(config: Any) -> int:
    return (5 + 2 * config.num_random_blocks) * config.block_size


def _short_rope_lengths(config: Any) -> list[int]:
    """LongRoPE changes all its frequencies if a batch is longer than this. Kinds of layer may each have their own."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [kind for kind in (rope, *rope.values()) if isinstance(kind, Mapping)]
    return [kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"]
