"""Which layers lie in the top blocks, and which of their outputs can carry variance to the logits."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.core.encoded import Inputs
from calibrant.core.errors import NotApplicable
from calibrant.methods.blocks.graph import Attention, Linear, Node, Unknown
from calibrant.methods.blocks.layers import Layer, block_starts, linear_layers
from calibrant.methods.blocks.propagation import head_of, rules_of
from calibrant.methods.blocks.tracer import Tracer
from calibrant.models.internals.interior import Interior, hooked
from calibrant.models.running.batching import Batch

_WIDEST_COVARIANCE = 128
_SAMPLE_ROWS = 4


@dataclass(frozen=True)
class Survey:
    """`outputs` leaves out queries and keys. `narrow` says that covariances can be carried, and cheaply.

    `refusal` names an operation between the layers and the logits that has no rule. What lies below it cannot be
    surveyed, so then `outputs` holds all of every layer.
    """

    outputs: dict[Layer, Tensor]
    narrow: bool
    refusal: NotApplicable | None

    def require_rules(self) -> None:
        if self.refusal is not None:
            raise self.refusal


def _first_batch(inside: Interior, sample: Inputs) -> Batch:
    return next(inside.batches(sample.take(range(min(len(sample), _SAMPLE_ROWS)))))[1]


def top_layers(inside: Interior, sample: Inputs, blocks: int | None) -> tuple[list[Layer], int]:
    """The linear layers of the top `blocks` and of the head, or all for None; and how many blocks they span."""
    layers, ran = linear_layers(inside.module), list[Layer]()
    with hooked([layer.module for layer in layers], lambda index, *_: ran.append(layers[index])):
        inside.logits(_first_batch(inside, sample))
    if not (order := list(dict.fromkeys(ran))):
        raise NotApplicable(f"{inside.network.name} runs no linear layer that can be made uncertain.")
    starts = block_starts(inside.module, order)
    if blocks is None:
        return order, len(starts) - 1
    count = min(blocks, len(starts) - 1)
    return order[starts[-1 - count] :], count


def survey(inside: Interior, sample: Inputs, layers: Collection[Layer]) -> Survey:
    try:
        nodes = _graph(inside, sample, layers)
    except NotApplicable as refusal:
        return Survey({layer: torch.arange(len(layer.stored)) for layer in layers}, False, refusal)
    rules = [node.rule for node in nodes if isinstance(node, Linear | Attention) and node.rule is not None]
    read = {
        layer: [rule.outputs.cpu() for rule in rules if rule.layer.module is layer.module] for layer in layers
    }
    outputs = {layer: torch.cat(parts).unique() for layer, parts in read.items() if parts}
    if not outputs:
        raise NotApplicable(
            "No variance reaches the logits: attention takes its queries and keys at their means, and no other "
            "layer that the logits depend on is uncertain."
        )
    narrow = all(node.carries_covariance for node in nodes)
    return Survey(outputs, narrow and max(len(rule.outputs) for rule in rules) <= _WIDEST_COVARIANCE, None)


def _graph(inside: Interior, sample: Inputs, layers: Collection[Layer]) -> list[Node]:
    """Every node that the logits' variance depends on."""
    tracer = Tracer(
        inside.module, rules_of(inside.module, ()), {layer.module for layer in layers}, settle=False
    )
    batch = _first_batch(inside, sample)
    with tracer.tracing():
        logits = inside.network.logits(batch)
    last = tracer.node_of(logits)
    nodes = [] if last is None else list(_below(head_of(last, logits, torch.eye(logits.shape[1]))[0]))
    for node in nodes:
        if isinstance(node, Unknown):
            raise node.refusal()
    return nodes


def _below(top: Node) -> Iterator[Node]:
    seen, waiting = {top}, [top]
    while waiting:
        yield (node := waiting.pop())
        fresh = [parent for parent in dict.fromkeys(node.parents) if parent not in seen]
        seen.update(fresh)
        waiting += fresh
