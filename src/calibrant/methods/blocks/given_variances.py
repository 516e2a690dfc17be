"""Variances that the user brings, by parameter name, as a diagonal posterior."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from calibrant.core.errors import InputError
from calibrant.methods.blocks.layers import Layer
from calibrant.methods.blocks.posterior import LayerPosterior

_WANTED = "a .safetensors file, or a dict of tensors by parameter name"


def read_variances(source: Any) -> dict[str, Tensor]:
    if isinstance(source, str | os.PathLike):
        try:
            source = load_file(Path(source).expanduser())
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read the variances {source}: {error}. Give {_WANTED}.") from error
    if not isinstance(source, Mapping) or not source:
        raise InputError(f"variances is {source!r:.60}. Give {_WANTED}.")
    return {str(name): _checked(name, values) for name, values in source.items()}


def _checked(name: str, values: Any) -> Tensor:
    try:
        tensor = torch.as_tensor(values).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The variances of {name} are not numbers. Give {_WANTED}.") from error
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    if not (tensor.isfinite() & (tensor >= 0)).all():
        raise InputError(
            f"Some variances of {name} are negative, NaN or infinite. Give finite ones, 0 or more."
        )
    return tensor


def check_names(variances: Mapping[str, Tensor], model: nn.Module) -> None:
    """Each name is a parameter's, with a variance for every entry or one for them all."""
    shapes = {name: weight.shape for name, weight in model.named_parameters(remove_duplicate=False)}
    for name, values in variances.items():
        if name not in shapes:
            raise InputError(
                f"There are variances for {name!r}, but the model has no such parameter. Use the names of "
                f"model.named_parameters(), such as {next(reversed(shapes))!r}."
            )
        if values.ndim and values.shape != shapes[name]:
            raise InputError(
                f"The variances of {name} have shape {tuple(values.shape)}, but the parameter has "
                f"{tuple(shapes[name])}. Give one for each entry, in the same layout."
            )


def _names_of(layer: Layer) -> tuple[str, str]:
    """Those of its weight and its bias."""
    prefix = "".join(
        f"{part}." for part in (layer.name, "base_layer" * (layer.base is not layer.module)) if part
    )
    return f"{prefix}weight", f"{prefix}bias"


def covered(variances: Mapping[str, Tensor], layers: Sequence[Layer]) -> list[Layer]:
    found = [layer for layer in layers if any(name in variances for name in _names_of(layer))]
    if not found:
        raise InputError(
            f"None of the variances is for a linear layer that may be uncertain, such as {_names_of(layers[-1])[0]}. "
            "Give some, or raise blocks."
        )
    return found


def as_posterior(variances: Mapping[str, Tensor], layer: Layer, outputs: Tensor) -> LayerPosterior:
    """A weight or a bias with no variances is certain."""
    weight, bias = (variances.get(name, torch.zeros(())).to(layer.dtype) for name in _names_of(layer))
    columns = [(weight.T if layer.transposed and weight.ndim else weight).expand(layer.stored.shape)]
    if layer.bias is not None:
        columns.append(bias.expand(len(layer.stored))[:, None])
    return LayerPosterior(layer.index, outputs, torch.cat(columns, 1)[outputs])


def unused_warning(variances: Mapping[str, Tensor], used: Sequence[Layer]) -> tuple[str, ...]:
    names = {name for layer in used for name in _names_of(layer)}
    if not (unused := [name for name in variances if name not in names]):
        return ()
    return (
        f"The variances of {len(unused)} of the {len(variances)} parameters are not used, such as {unused[-1]}. "
        "Only linear layers in the chosen blocks are uncertain, and not those of queries and keys.",
    )
