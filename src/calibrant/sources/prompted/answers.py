"""Score labels of several tokens, by as many tokens as it takes to tell them apart."""

from collections.abc import Sequence

import torch
from torch import Tensor

from calibrant.core.errors import InputError

Path = tuple[int, ...]


class Answers:
    """The labels' tokens as a tree. The model is read after each of `nodes`, the first of which is empty.

    A label's score is the log-probability that the reply starts with its telling tokens, plus the first
    position's normaliser. So a label that one token tells apart has that token's logit. If a label is the start
    of others, its reply must also not go on as one of them.
    """

    def __init__(self, words: Sequence[str], tokens: Sequence[Sequence[int]], unknown: int | None) -> None:
        whole = [tuple(ids) for ids in tokens]
        self._paths, self._stops = list[Path](), list[bool]()
        for index, ids in enumerate(whole):
            if whole.index(ids) < index:
                raise InputError(
                    f"The tokenizer reads the labels {words[whole.index(ids)]!r} and {words[index]!r} alike, so "
                    "the model cannot tell them apart. Rename one."
                )
            if set(ids) <= {unknown}:
                raise InputError(f"The tokenizer has no tokens for the label {words[index]!r}. Rename it.")
            shared = max(shared_length(ids, other) for other in whole[:index] + whole[index + 1 :])
            self._paths.append(ids[: shared + 1])
            self._stops.append(shared == len(ids))
        ends = zip(self._paths, self._stops, strict=True)
        self.nodes = sorted({path[:size] for path, stops in ends for size in range(len(path) + stops)})
        self.leaves = [
            a for a, b in zip(self.nodes, [*self.nodes[1:], None], strict=True) if not _under(b, a)
        ]
        self.tokens = sorted({token for path in self._paths for token in path})
        self.first = [path[0] for path in self._paths]

    def read(self, logits: Tensor) -> Tensor:
        """(..., tokens + 1) from a whole vocabulary's logits: those of `tokens`, and all the others as one."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        index = torch.tensor(self.tokens, device=logits.device)
        rest = logits.index_fill(-1, index, -torch.inf).logsumexp(-1, keepdim=True)
        return torch.cat([logits[..., index], rest], -1)

    def scores(self, reads: Tensor) -> Tensor:
        """(..., labels) from what was `read` at each node, (..., nodes, tokens + 1)."""
        logs = reads.double().log_softmax(-1)
        logs[..., 0, :] = reads[..., 0, :]
        node, column = ({key: i for i, key in enumerate(keys)} for keys in (self.nodes, self.tokens))
        scores = []
        for path, stops in zip(self._paths, self._stops, strict=True):
            steps = [node[path[:size]] for size in range(len(path))]
            score = logs[..., steps, [column[token] for token in path]].sum(-1)
            if stops:
                onward = {column[other[len(path)]] for other in self._paths if _under(other, path)}
                others = [i for i in range(logs.shape[-1]) if i not in onward]
                score = score + logs[..., node[path], others].logsumexp(-1)
            scores.append(score)
        return torch.stack(scores, -1).to(reads.dtype)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


def _under(path: Path | None, node: Path) -> bool:
    return path is not None and len(path) > len(node) and path[: len(node)] == node
