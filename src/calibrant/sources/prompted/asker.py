"""One batch of a language model: its logits where it is read, and its pooled states."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from calibrant.models.internals.trace import first_tensor
from calibrant.models.running.network import Network
from calibrant.sources.prompted.reader import Reader
from calibrant.sources.prompted.trees import Tree, padded, pooling_weights, visible

EMBEDDINGS = "embeddings"


@dataclass(frozen=True)
class Found:
    """For each tree. `reads` is (trees, reads, tokens + 1), and `features` the output layer's input at the answer.

    A depth's state is the mean over the text and then the state at the answer, side by side.
    """

    reads: Tensor
    features: Tensor
    states: dict[str, Tensor]


class Asker:
    """A causal model. With a `start`, the trees go on from it. Without, each is a plain sequence."""

    def __init__(self, network: Network, reader: Reader) -> None:
        self.network, self.module, self.answers = network, network.module, reader.answers
        self.blocks = _blocks(self.module)
        # Transformers renamed this argument during version 5.
        self._cache = "cache" if "cache" in signature(self.module.forward).parameters else "past_key_values"

    @property
    def depths(self) -> list[str]:
        return [EMBEDDINGS, *map(str, range(1, len(self.blocks) + 1))] if self.blocks else []

    def begin(self, ids: Sequence[int]) -> Any:
        from calibrant.sources.prompted.start import Start

        start = Start()
        if ids:
            tokens = self._placed(torch.tensor([ids]))
            with self._reading(torch.zeros(1, 1, dtype=torch.long)):
                self.module(input_ids=tokens, use_cache=True, **{self._cache: start})
        start.frozen = True
        return start

    def run(self, trees: Sequence[Tree], depths: Sequence[str], start: Any = None) -> Found:
        ids = padded([tree.ids for tree in trees], self.network.pad_id)
        given = {"input_ids": ids, "attention_mask": padded([[1] * len(tree.ids) for tree in trees], 0)}
        options: dict[str, Any] = {"use_cache": False}
        if start is not None:
            length, dtype = start.get_seq_length(), self.network.dtype
            hidden = ~visible(trees, length)
            given["attention_mask"] = hidden.to(dtype) * torch.finfo(dtype).min
            given["position_ids"] = length + padded([tree.depths for tree in trees], 0)
            options = {self._cache: start, "use_cache": True} if length else options
        weights, states = pooling_weights(trees).to(self.network.output_dtype), dict[str, Tensor]()

        def keep(depth: str, state: Tensor) -> None:
            states[depth] = _pooled(weights, state)

        places = padded([list(tree.reads.values()) for tree in trees], 0)
        with _tapped(self.blocks, depths, keep), self._reading(places) as last:
            output = self.module(**{name: self._placed(part) for name, part in given.items()}, **options)
        return Found(self.answers.read(output.logits), _pooled(weights[:, 1:], last[0]), states)

    @contextmanager
    def _reading(self, places: Tensor) -> Iterator[list[Tensor]]:
        """Only these places reach the output layer. The list gets all of its input."""
        last: list[Tensor] = []

        def choose(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            last[:] = args[:1]
            return args[0].take_along_dim(places.to(args[0].device)[..., None], 1)

        with self.module.get_output_embeddings().register_forward_pre_hook(choose, prepend=True):
            yield last

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.network.device)


class EncoderAsker(Asker):
    """An encoder-decoder. Its encoder reads both ways, so no start can be shared, but its answers share the prompt.

    Each tree is a bare prompt. The text's states are the encoder's, and the answer's are the decoder's.
    """

    def __init__(self, network: Network, reader: Reader) -> None:
        super().__init__(network, reader)
        self.blocks, self._lower = _blocks(self.module.get_encoder()), _blocks(self.module.get_decoder())
        configs = (self.module.config, self.module.generation_config)
        starts = (getattr(config, "decoder_start_token_id", None) for config in configs)
        self._lead = [next((token for token in starts if token is not None), self.module.config.pad_token_id)]
        self._lead += reader.lead

    def run(self, trees: Sequence[Tree], depths: Sequence[str], start: Any = None) -> Found:
        ids = self._placed(padded([tree.ids for tree in trees], self.network.pad_id))
        mask = self._placed(padded([[1] * len(tree.ids) for tree in trees], 0))
        weights, first = pooling_weights(trees).to(self.network.output_dtype), len(self._lead) - 1
        share, text, answer = weights[:, 1].sum(1)[:, None, None], dict[str, Tensor](), dict[str, Tensor]()

        def keep_text(depth: str, state: Tensor) -> None:
            text[depth] = _pooled(weights[:, :1], state)

        def keep_answer(depth: str, state: Tensor) -> None:
            answer[depth] = _pooled(share, state[:, first : first + 1])

        with _tapped(self.blocks, depths, keep_text):
            encoded = self.module.get_encoder()(input_ids=ids, attention_mask=mask)
        level = {  # A decoder may have fewer blocks.
            depth: depth
            if depth == EMBEDDINGS
            else str(-(-int(depth) * len(self._lower) // len(self.blocks)))
            for depth in depths
        }
        reads = {}
        for leaf in self.answers.leaves:
            reply = ids.new_tensor([*self._lead, *leaf]).repeat(len(trees), 1)
            places = torch.arange(first, reply.shape[1]).repeat(len(trees), 1)
            with _tapped(self._lower, list(level.values()), keep_answer), self._reading(places) as last:
                given = {"encoder_outputs": encoded, "attention_mask": mask, "decoder_input_ids": reply}
                found = self.answers.read(self.module(**given, use_cache=False).logits)
            reads |= {leaf[:size]: found[:, size] for size in range(len(leaf) + 1)}
        return Found(
            torch.stack([reads[node] for node in self.answers.nodes], 1),
            _pooled(share, last[0][:, first : first + 1]),
            {depth: torch.cat([text[depth], answer[level[depth]]], 1) for depth in depths},
        )


def _blocks(module: nn.Module) -> list[nn.Module]:
    """Of the lists of modules, the one with the most weights."""
    lists = [part for part in module.modules() if isinstance(part, nn.ModuleList)]
    return list(max(lists, key=lambda part: sum(p.numel() for p in part.parameters()), default=[]))


def _pooled(weights: Tensor, state: Tensor) -> Tensor:
    return torch.bmm(weights.to(state.device), state.to(weights.dtype)).flatten(1)


@contextmanager
def _tapped(
    blocks: Sequence[nn.Module], depths: Sequence[str], keep: Callable[[str, Tensor], None]
) -> Iterator[None]:
    def before(_: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        after(EMBEDDINGS, _, None, (args, kwargs))

    def after(depth: str, _: nn.Module, args: Any, output: Any) -> None:
        state = first_tensor(output)
        assert state is not None
        keep(depth, state)

    with ExitStack() as hooks:
        for depth in dict.fromkeys(depths):
            if depth == EMBEDDINGS:
                hooks.enter_context(blocks[0].register_forward_pre_hook(before, with_kwargs=True))
            else:
                hooks.enter_context(blocks[int(depth) - 1].register_forward_hook(partial(after, depth)))
        yield
