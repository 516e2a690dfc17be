"""Find the padding in token ids that come without an attention mask."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from calibrant.core.errors import InputError


def masks_for(rows: Sequence[Tensor], config: Any, tokenizer: Any | None, first: int) -> list[Tensor]:
    """False for the pad id at either end of a row. `first` is the index of the first row, for messages.

    An id may also be one that starts or ends a text, or nothing may say that it pads. It is then a real token
    if every row has it once, and otherwise the rows are refused.
    """

    def id_of(role: str) -> Any:
        return getattr(config if tokenizer is None else tokenizer, f"{role}_token_id", None)

    own = getattr(config, "pad_token_id", None)
    declared = next((token for token in (id_of("pad"), own) if token is not None and token >= 0), None)
    pad = id_of("eos") if declared is None else declared
    masks = [(ids != pad) if isinstance(pad, int) else ids == ids for ids in rows]
    before = [int((mask.cumsum(0) == 0).sum()) for mask in masks]
    after = [int((mask.flip(0).cumsum(0) == 0).sum()) for mask in masks]
    # A decoder itself pools the last token that is not its own pad id, even if that is its end token.
    doubts = (
        declared is None or pad in (id_of("bos"), id_of("cls")),
        pad == id_of("sep") or (pad == id_of("eos") and pad != own),
    )
    for counts, doubtful in zip((before, after), doubts, strict=True):
        if doubtful and any(counts):
            if set(counts) != {1}:
                raise InputError(
                    f"Row {first + counts.index(max(counts)) + 1} starts or ends with the id {pad}, which may be "
                    "padding or a token of the text. Give the attention_mask beside the input_ids."
                )
            counts[:] = [0] * len(rows)
    for mask, start, end in zip(masks, before, after, strict=True):
        mask[start : len(mask) - end] = True
    return masks
