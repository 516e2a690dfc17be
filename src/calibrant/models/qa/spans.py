"""Overlapping windows over a passage, and the choice of a span in it.

Position 0 stands for "no answer", and position k for the passage's k-th token.
"""

import math

import torch
from torch import Tensor

MAX_SPAN = 30


def window_starts(tokens: int, room: int) -> list[int]:
    """Where windows of `room` tokens begin, so that they cover the passage and overlap by a third or more."""
    if tokens <= room:
        return [0]
    step = max(1, room - room // 3)
    return [*range(0, tokens - room, step), tokens - room]


def owners(tokens: int, starts: list[int], room: int) -> Tensor:
    """For each token, the window in which it lies furthest from an edge: (tokens,)."""
    inside = torch.arange(tokens)[None] - torch.tensor(starts)[:, None]
    return torch.minimum(inside, room - 1 - inside).argmax(0)


def mask_null(logits: Tensor, allow_null: bool) -> Tensor:
    """(..., positions, 2) logits with "no answer" ruled out, unless it is allowed."""
    return logits if allow_null else logits.index_fill(-2, torch.tensor([0]), -math.inf)


def top_spans(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The best (start, end) pairs, (count, 2), and their scores start_i + end_j, with 0 ≤ j − i < MAX_SPAN.

    `logits` is (positions, 2). "No answer" is the pair (0, 0). Fewer come back if fewer are possible.
    """
    ends = torch.nn.functional.pad(logits[:, 1], (0, MAX_SPAN - 1), value=-math.inf)
    scores = logits[:, :1] + ends.unfold(0, MAX_SPAN, 1)
    scores[0, 1:] = -math.inf
    best, index = scores.flatten().topk(min(count, int(scores.isfinite().sum())))
    first = index // MAX_SPAN
    return torch.stack([first, first + index % MAX_SPAN], 1), best
