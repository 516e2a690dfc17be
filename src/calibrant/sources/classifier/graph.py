"""A network's pass as tensor operations alone, for an ONNX graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from calibrant.core.encoded import Encoded, Inputs
from calibrant.core.errors import InputError
from calibrant.models import Model, TextInputs, tensor_rows
from calibrant.models.inputs import MASK
from calibrant.models.running.batching import Batch, TokenRows
from calibrant.models.running.network import Network
from calibrant.sources.tracing import Tensors, Traced

_NO_LIMIT = 2**31 - 1
_TEXTS = [
    "Is it ready?",
    "No.",
    "This one is a little longer, so that the others are padded.",
    "Thank you",
    "It is.",
]


@contextmanager
def trace_network(
    model: Model, layers: Sequence[str], example: Any, finish: Callable[[Encoded], Encoded], *, pairs: bool
) -> Iterator[Traced]:
    sample = _sample(model, example, pairs=pairs)
    with model.traceable(sample, layers) as (network, run):
        rows = network.rows(sample)
        if network.dtype != torch.float32 or network.device.type != "cpu":
            raise InputError("Only a float32 model on the CPU can be exported. Fit or load it as one.")
        if (padded := isinstance(rows, TokenRows)) and not network.pads:
            raise InputError(f"Padding changes the outputs of {model.name}, so it cannot be exported.")
        prepare = _padded_as_fitted(network) if padded else _as_given
        traced, others = (
            network.place(rows.batch(chosen)).tensors for chosen in ([0, 1], range(len(sample)))
        )
        yield Traced(
            lambda tensors: finish(run(prepare(tensors))),
            _named(traced),
            _named(others),
            finish(model.encode(sample, layers=layers, cache=False).encoded),
            network.module,
            ("rows", "tokens") if padded else ("rows",),
            _about_tokens(network) if padded else {},
        )


def _about_tokens(network: Network) -> dict[str, str]:
    about, most = {"max_length": str(network.max_length or _NO_LIMIT)}, network.family.most_padded
    if (network.max_length or _NO_LIMIT) > most:
        raise InputError(
            f"{network.name} computes a batch of over {most:,} tokens in another way, so a row would depend on "
            f"its batch. Fit again with --max-length {most}, or serve it from Python."
        )
    rules = network.tokenizer and network.tokenizer.standalone(network.max_length)
    return about | {"tokenizer": rules} if rules else about


def _sample(model: Model, example: Any, *, pairs: bool) -> Inputs:
    if example is None:
        if not model.takes_text:
            raise InputError(
                f"{model.name} takes tensors. From Python, pass a batch of its inputs as example=."
            )
        return TextInputs(_TEXTS, _TEXTS[::-1] if pairs else None)
    inputs = tensor_rows(example, "example", labelled=None)[0]
    return inputs.take([row % len(inputs) for row in range(len(_TEXTS))])


def _named(tensors: Tensors) -> Tensors:
    """Arguments given by position become `input_0`, `input_1` and so on."""
    return {f"input_{name}" if name.isdigit() else name: tensor for name, tensor in tensors.items()}


def _as_given(tensors: Tensors) -> Batch:
    by_position = "input_0" in tensors
    return Batch({name.removeprefix("input_") if by_position else name: t for name, t in tensors.items()})


def _padded_as_fitted(network: Network) -> Callable[[Tensors], Batch]:
    """Move any padding to the right, and write it with the id that the model was calibrated with."""

    def prepare(tensors: Tensors) -> Batch:
        leading = (tensors[MASK].cumsum(1) == 0).sum(1, keepdim=True)
        places = torch.arange(tensors[MASK].shape[1]) + leading
        places = torch.where(places < places.shape[1], places, places - places.shape[1])
        moved = {name: tensor.gather(1, places) for name, tensor in tensors.items()}
        ids, mask = moved["input_ids"].masked_fill(moved[MASK] == 0, network.pad_id), moved[MASK]
        if network.tokenizer is not None:
            blank = (mask.sum(1, keepdim=True) == 0) & (torch.arange(mask.shape[1]) == 0)
            ids, mask = ids.masked_fill(blank, network.tokenizer.blank()), mask.masked_fill(blank, 1)
        return Batch(moved | {"input_ids": ids, MASK: mask})

    return prepare
