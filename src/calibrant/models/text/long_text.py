"""Tokenise only as much of a long text as a model will read. A tokenizer takes about 500 bytes a character."""

import re
from collections.abc import Callable, Iterator, Sequence

Ids = Callable[[str], list[int]]
"""From a text to its tokens, without special ones around them."""

CHARACTERS_AT_ONCE = 100_000
_FIRST_GUESS = 6  # characters a token
_FURTHER = 1000
_LONGEST_TOKEN = 32
_PIECES = re.compile(rf".{{1,{CHARACTERS_AT_ONCE}}}(?:[^ ]{{1,{_FURTHER}}}(?= ))?", re.DOTALL)


def shortened(text: str, count: int, ids: Ids, side: str = "right") -> str:
    """A start of the text with its first `count` tokens. If the left `side` is cut, an end with its last ones.

    A cut changes the tokens near it, so it moves outwards until a further cut gives the same `count` tokens.
    All the tokens of an unbroken run may depend on where it ends, so there each place within a token is tried.
    """

    def part(size: int) -> str:
        return text[:size] if side == "right" else text[-size:]

    size, kept = _FIRST_GUESS * count, slice(count) if side == "right" else slice(-count, None)
    while 4 * (size + _FURTHER) < len(text):
        near, far = part(size), part(size + _FURTHER)
        cuts = range(size + _FURTHER, size, -1)[: 1 if far.count(" ") > near.count(" ") else _LONGEST_TOKEN]
        if len(tokens := ids(near)) > count and all(ids(part(cut))[kept] == tokens[kept] for cut in cuts):
            return far
        size *= 2
    return text


def shortened_pair(first: str, second: str, count: int, ids: Ids, side: str) -> tuple[str, str]:
    """Truncation gives an odd token to the text that has more tokens, so that one is left the longer."""
    one, two = shortened(first, count, ids, side), shortened(second, count, ids, side)
    if len(one) + len(two) == len(first) + len(second):
        return first, second
    sizes = len(ids(one)), len(ids(two))
    if min(sizes) < count:
        return one, two
    if token_count(first, ids) > token_count(second, ids):
        return shortened(first, sizes[1] + 1, ids, side), two
    return one, shortened(second, sizes[0] + 1, ids, side)


def token_count(text: str, ids: Ids) -> int:
    """Counted in pieces that end before a space."""
    return sum(len(ids(piece[0])) for piece in _PIECES.finditer(text))


def portions(sizes: Sequence[int]) -> Iterator[slice]:
    """Runs of rows, with these numbers of characters, to tokenise at once."""
    start = held = 0
    for row, size in enumerate(sizes):
        if held and held + size > CHARACTERS_AT_ONCE:
            yield slice(start, row)
            start, held = row, 0
        held += size
    yield slice(start, len(sizes))
