"""Open a model from a name, a folder or memory, and refuse what cannot work."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any

from torch import nn

from calibrant.core.errors import InputError
from calibrant.models import huggingface, weights
from calibrant.models.model import Model
from calibrant.models.network import Network
from calibrant.models.tokenizer import Tokenizer


def open_model(
    model: str | os.PathLike[str] | nn.Module,
    *,
    device: str | None = None,
    max_length: int | None = None,
    layers: Sequence[str] | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
) -> Model:
    """Open a hub name, a folder, a loaded Hugging Face model or any `nn.Module`, which is never changed."""
    asked = None if device is None else weights.parse_device(device)
    if max_length is not None and not (isinstance(max_length, Integral) and int(max_length) > 0):
        raise InputError(f"max_length is {max_length!r}. Give a positive number of tokens.")
    source = None
    if isinstance(model, str | os.PathLike):
        source = huggingface.locate(model if isinstance(model, str) else Path(model))
        module = huggingface.load_classifier(source, trust_remote_code=trust_remote_code)
    else:
        module = unwrap(model)
    name = source or type(module).__name__
    found = find_tokenizer(module, source, tokenizer, trust_remote_code)
    reader = None if found is None else Tokenizer(found)
    length = choose_max_length(module, name, reader, None if max_length is None else int(max_length))
    network = Network(module, name, weights.choose_device(module, asked), reader, length)
    names = None if layers is None else [layers] if isinstance(layers, str) else [str(n) for n in layers]
    return Model(module, network, source, names)


def unwrap(model: object) -> nn.Module:
    """The module itself, without a wrapper that compiles or distributes it."""
    if not isinstance(model, nn.Module):
        raise InputError(
            f"The model is a {type(model).__name__}. Give a hub name, a folder or a torch.nn.Module."
        )
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    if hasattr(model, "_orig_mod"):
        return unwrap(model._orig_mod)
    if any(nn.parameter.is_lazy(t) or t.is_meta for t in chain(model.parameters(), model.buffers())):
        raise InputError(
            f"{type(model).__name__} has lazy or offloaded weights. Load all its trained weights first."
        )
    return model


def find_tokenizer(module: Any, source: str | None, given: Any, trust_remote_code: bool) -> Any | None:
    if isinstance(given, str | Path):
        found = huggingface.load_tokenizer(huggingface.locate(given), trust_remote_code=trust_remote_code)
        if found is None:
            raise InputError(f"{given} holds no tokenizer. Give a folder written by its save_pretrained.")
        return found
    if given is not None or not huggingface.reads_tokens(module):
        return given
    if source is not None:
        return huggingface.load_tokenizer(source, trust_remote_code=trust_remote_code)
    with suppress(InputError):  # Token ids need none, and texts get a message of their own.
        origin = huggingface.locate(module.name_or_path)
        return huggingface.load_tokenizer(origin, trust_remote_code=trust_remote_code)
    return None


def choose_max_length(
    module: nn.Module, name: str, tokenizer: Tokenizer | None, asked: int | None
) -> int | None:
    text_models = (part for part in module.modules() if huggingface.reads_tokens(part))
    limit = next(map(huggingface.position_limit, text_models), None)
    if asked is None:
        limits = (limit, None if tokenizer is None else tokenizer.limit)
        return min((length for length in limits if length is not None), default=None)
    if limit is not None and asked > limit:
        raise InputError(f"max_length is {asked:,}, but {name} takes at most {limit:,} tokens. Lower it.")
    return asked
