"""Find the final linear layer, and prove that the model's output is that layer's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from calibrant.core.encoded import with_intercept
from calibrant.core.errors import InputError
from calibrant.core.likelihood import ABSENT
from calibrant.models.adapters.adapter import is_linear, linear_weights
from calibrant.models.internals.trace import Site, first_tensor
from calibrant.models.running.batching import Batch
from calibrant.models.running.network import Network


class NoHead(Exception):
    """The model's output is not that of a linear layer. The message says why."""


@dataclass(frozen=True)
class Head:
    """`log_softmax` says that the model normalises the layer's output, which changes no probability.

    `layer` is linear, perhaps under an adapter. `rows` are those of its outputs that are used, if not all.
    """

    layer: Any
    log_softmax: bool = False
    rows: list[int] | None = None

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """(outputs, features + 1) on the CPU, bias last."""
        weight, bias = linear_weights(self.layer, self.rows or slice(None))
        return torch.cat([weight, bias[:, None]], 1).detach().cpu().to(dtype)

    def run(self, network: Network, batch: Batch) -> tuple[Tensor, Tensor]:
        """Logits and features of a placed batch."""
        with watching(self.layer) as seen:
            logits = network.logits(batch)
        features, outputs = seen
        if self.rows is not None:
            return logits, features[:, 0]
        if outputs.numel() == logits.numel():
            logits = outputs.reshape_as(logits) if self.log_softmax else logits
            return logits, features.reshape(batch.rows, -1)
        position = _pooled_position(outputs, logits, batch.mask)
        return logits, features[torch.arange(batch.rows, device=position.device), position]


@contextmanager
def watching(layer: nn.Module) -> Iterator[list[Tensor]]:
    """A list that holds the input and the output of the layer's latest call."""
    seen: list[Tensor] = []

    def keep(_: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        features = first_tensor((args, kwargs))
        assert features is not None
        seen[:] = features, output

    with layer.register_forward_hook(keep, with_kwargs=True):
        yield seen


def find_head(network: Network, sites: list[Site], batch: Batch, logits: Tensor) -> Head:
    """The linear layer whose output the model returns. `logits` is the model's output for `batch`."""
    if network.scorer is not None:
        options = Head(network.module.get_output_embeddings(), rows=network.scorer.option_ids)
        _check_reproduces(network, options, batch)
        return options
    linear: list[Any] = [site.module for site in sites if is_linear(site.module) and not site.is_input]
    for layer in dict.fromkeys(reversed(linear)):
        if layer.out_features == logits.shape[1] and (head := _probe(network, layer, batch)):
            _check_reproduces(network, head, batch)
            return head
    leaves = [site.module for site in sites if not any(site.module.children())]
    sums_to_one = logits.shape[1] > 1 and _close(logits.sum(1), torch.ones(len(logits))) and logits.min() >= 0
    if sums_to_one:
        raise _ends_in(network, "softmax")
    if leaves and isinstance(leaves[-1], nn.Sigmoid) and logits.min() >= 0 and logits.max() <= 1:
        raise _ends_in(network, "sigmoid")
    if not linear:
        raise NoHead(f"{network.name} runs no nn.Linear layer that can be observed.")
    raise NoHead(f"The output of {network.name} is not that of its last linear layer: something follows it.")


def _probe(network: Network, layer: nn.Linear, batch: Batch) -> Head | None:
    """Swap the layer's output for widely spread values, and see what comes out of the model.

    The real outputs would not do: a ReLU or a clamp after the layer may leave a few rows unchanged.
    """

    def spread(_: nn.Module, args: Any, output: Tensor) -> Tensor:
        steps = torch.arange(1, output.numel() + 1, device=output.device)
        values = (steps * 2.4).cos() * torch.where(steps % 3 == 0, 300, 3)
        planted[:] = [values.reshape(output.shape).to(output.dtype)]
        return planted[0].clone()

    planted: list[Tensor] = []
    with layer.register_forward_hook(spread):
        logits = network.logits(batch).float()
    outputs = planted[0].float().to(logits.device)
    if outputs.numel() != logits.numel():
        pooled = outputs.ndim == 3 and len(outputs) == len(logits)
        return Head(layer) if pooled and (outputs == logits[:, None]).all(2).any(1).all() else None
    outputs = outputs.reshape_as(logits)
    if torch.equal(outputs, logits):
        return Head(layer)
    for name, squashed in (("sigmoid", outputs.sigmoid()), ("softmax", outputs.softmax(1))):
        if _close(logits, squashed):
            raise _ends_in(network, name)
    return Head(layer, log_softmax=True) if _close(logits, outputs.log_softmax(1)) else None


def _check_reproduces(network: Network, head: Head, batch: Batch) -> None:
    """A subclass of nn.Linear, or a hook on it, may compute something other than Wφ + b."""
    logits, features = (part.cpu().double() for part in head.run(network, batch))
    matrix = head.matrix(torch.float64)
    if features.shape[1] + 1 == matrix.shape[1]:
        design = with_intercept(features)
        # CUDA may multiply float32 matrices with a 10-bit mantissa.
        rounding = max(torch.finfo(network.dtype).eps, 1e-5 if network.device.type == "cpu" else 1e-3)
        close = (design @ matrix.T - logits).abs() <= 2 * rounding * (design.abs() @ matrix.abs().T)
        if (close | (logits == ABSENT)).all():
            return
    raise NoHead(f"The weights of the last linear layer of {network.name} do not reproduce its logits.")


def _pooled_position(outputs: Tensor, logits: Tensor, mask: Tensor | None) -> Tensor:
    """For a head that scores every token: the token whose scores the model returned, by whatever rule.

    Among equal scores the last real token wins.
    """
    rank = torch.arange(1, outputs.shape[1] + 1, device=outputs.device)
    if mask is not None and mask.shape == outputs.shape[:2]:
        rank = rank + rank[-1] * (mask != 0).to(rank)
    return ((outputs == logits.to(outputs.device)[:, None]).all(2) * rank).argmax(1)


def _close(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a.cpu().float(), b.cpu().float(), rtol=0.01, atol=0.001)


def _ends_in(network: Network, function: str) -> InputError:
    return InputError(
        f"{network.name} ends in a {function}, so it returns probabilities. Remove the {function}, so that "
        "it returns the logits of its last linear layer."
    )
