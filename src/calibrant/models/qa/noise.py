"""Dropout for a model that may have none of its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

INSERTED_RATE = 0.1
_FEED_FORWARD = ("mlp", "ffn", "feed_forward", "DenseReluDense")


def insertion_sites(model: Any) -> list[nn.Module]:
    """Each block's feed-forward part or, if they go by no known name, every dense layer but the output."""
    named = dict(model.named_modules())
    blocks = [part for name, part in named.items() if name.rpartition(".")[2] in _FEED_FORWARD]
    heads = [getattr(model, name, None) for name in ("lm_head", "qa_outputs")]
    return blocks or [part for part in named.values() if isinstance(part, nn.Linear) and part not in heads]


@contextmanager
def inserted_dropout(sites: list[nn.Module]) -> Iterator[None]:
    """Drop the outputs of these modules, until the block ends.

    The first token is spared. Language models park their attention on a few huge activations there, and
    dropping one of those wrecks the whole pass.
    """

    def drop(module: nn.Module, inputs: Any, output: Tensor | tuple[Any, ...]) -> Any:
        if isinstance(output, tuple):
            return (drop(module, inputs, output[0]), *output[1:])
        dropped = F.dropout(output, INSERTED_RATE)
        if output.ndim == 3:
            dropped[:, 0] = output[:, 0]
        return dropped

    with ExitStack() as hooks:
        for site in sites:
            hooks.enter_context(site.register_forward_hook(drop))
        yield
