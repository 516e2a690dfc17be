"""Read tensors, arrays, Datasets and DataLoaders into rows and labels."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from calibrant.core.errors import InputError
from calibrant.models.inputs import Column, TensorInputs

_LABELS = "labels"
_FORMS = "Give a tensor, an (inputs, labels) tuple, a dict of tensors, or a Dataset or DataLoader of those."


def is_tensor_data(data: object) -> bool:
    """Whether `tensor_rows` is the reader for this, as opposed to a table, a path or texts."""
    if type(data).__module__.startswith("datasets."):
        return getattr(data, "format", {}).get("type") == "torch"
    if isinstance(data, torch_data.Dataset | torch_data.DataLoader):
        return True
    if isinstance(data, tuple):
        return bool(data) and is_tensor_data(data[0])
    if isinstance(data, Mapping):
        inputs = [value for key, value in data.items() if key not in ("label", _LABELS)]
        return bool(inputs) and all(map(_is_numeric_array, inputs))
    return _is_numeric_array(data)


def tensor_rows(data: Any, name: str, *, labelled: bool | None) -> tuple[TensorInputs, np.ndarray | None]:
    """Read `data` once. Labels are required if `labelled` is true, ignored if false, and optional if None."""
    # Transforms and samplers may draw from the global generator, which must neither matter nor move.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        chunks = list(_chunks(data, name))
    if any(chunk.keys() != chunks[0].keys() for chunk in chunks):
        raise InputError(f"The rows of {name} do not all have the same fields. Give each the same ones.")
    labels = [chunk.pop(_LABELS) for chunk in chunks if _LABELS in chunk]
    if not sum(len(column) for chunk in chunks for column in chunk.values()):
        raise InputError(f"{name} has no rows. Give it at least one.")
    inputs = TensorInputs({key: _join([chunk[key] for chunk in chunks]) for key in chunks[0]})
    if labelled and not labels:
        raise InputError(f'{name} has no labels. Give (inputs, labels), or a dict with a "labels" entry.')
    if labelled is False or not labels:
        return inputs, None
    if len({part.shape[1:] for part in labels}) > 1:
        raise InputError(f"The labels of {name} differ in shape. Give each row one label or one 0/1 vector.")
    return inputs, np.concatenate(labels)


def _is_numeric_array(value: object) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def _chunks(data: Any, name: str) -> Iterator[dict[str, Any]]:
    """Runs of rows, each as {input name: tensor}, with an array of any labels under `_LABELS`."""
    if isinstance(data, torch_data.DataLoader):
        yield from _loader_chunks(data, name)
    elif type(data) is torch_data.TensorDataset:
        yield _chunk(data.tensors, name, batched=True)
    elif isinstance(data, Tensor | np.ndarray | tuple | Mapping):
        yield _chunk(data, name, batched=True)
    elif is_tensor_data(data):
        rows = data if isinstance(data, torch_data.IterableDataset) else (data[i] for i in _all(data, name))
        yield from (_chunk(row, name, batched=False) for row in rows)
    else:
        raise InputError(f"{name} is a {type(data).__name__}. {_FORMS}")


def _loader_chunks(loader: torch_data.DataLoader, name: str) -> Iterator[dict[str, Any]]:
    """Go round the loader's shuffling and `drop_last`, but keep its choice of rows and its `collate_fn`."""
    dataset, collate = loader.dataset, loader.collate_fn
    streams = isinstance(dataset, torch_data.IterableDataset)
    items: Any = dataset if streams else (dataset[i] for i in _sampled(loader, name))
    if loader.batch_sampler is None:  # The items are batches already.
        yield from (_chunk(collate(item), name, batched=True) for item in items)
    elif collate is torch_data.default_collate:
        yield from (_chunk(item, name, batched=False) for item in items)
    else:
        for batch in torch_data.BatchSampler(items, loader.batch_size or 32, drop_last=False):
            yield _chunk(collate(batch), name, batched=True)


def _sampled(loader: torch_data.DataLoader, name: str) -> list[Any]:
    """Each index that the loader could draw, once and in order."""
    sampler: Any = loader.sampler
    if isinstance(loader.batch_sampler, torch_data.BatchSampler) and hasattr(loader.batch_sampler, "sampler"):
        sampler = loader.batch_sampler.sampler
    elif loader.batch_sampler is not None:
        sampler = chain.from_iterable(loader.batch_sampler)
    if isinstance(sampler, torch_data.RandomSampler):
        return list(_all(sampler.data_source, name))
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        sampler = sampler.indices
    indices = [index.tolist() if isinstance(index, Tensor | np.generic) else index for index in sampler]
    if indices and isinstance(indices[0], list):
        return indices
    return sorted(set(indices))


def _all(dataset: Any, name: str) -> range:
    if not hasattr(dataset, "__len__"):
        raise InputError(f"The Dataset given as {name} has no length. Define its __len__.")
    return range(len(dataset))


def _chunk(item: Any, name: str, *, batched: bool) -> dict[str, Any]:
    fields = _fields(item)
    labels = fields.pop(_LABELS, None)
    # Strings beside the tensors of a dict, such as the raw text or a file name, are not for the model.
    chunk: dict[str, Any] = {
        key: _tensor(value, name) for key, value in fields.items() if key.isdigit() or not _is_text(value)
    }
    if not chunk:
        raise InputError(f"{name} holds no tensors for the model. {_FORMS}")
    if labels is not None:
        chunk[_LABELS] = _label_array(labels, name)
    if not batched:
        return {key: value[None] for key, value in chunk.items()}
    if len({value.shape[:1] for value in chunk.values()}) > 1 or not next(iter(chunk.values())).ndim:
        shapes = ", ".join(f"{'inputs' if k.isdigit() else k} {tuple(v.shape)}" for k, v in chunk.items())
        raise InputError(
            f"The shapes in {name} are {shapes}. Each must have one entry a row on its first axis."
        )
    return chunk


def _fields(item: Any) -> dict[str, Any]:
    if isinstance(item, Mapping):
        label = _LABELS if _LABELS in item else "label"
        return {_LABELS if key == label else str(key): value for key, value in item.items()}
    if not isinstance(item, tuple | list) or not item:
        return {"0": item}
    if len(item) == 1:
        return _fields(item[0])
    *inputs, labels = item
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        return _fields(inputs[0]) | {_LABELS: labels}
    if len(inputs) == 1 and isinstance(inputs[0], tuple) and all(map(_is_numeric_array, inputs[0])):
        inputs = list(inputs[0])
    return {str(position): value for position, value in enumerate(inputs)} | {_LABELS: labels}


def _is_text(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list | tuple) and value else value, str)


def _tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().cpu().to_dense()
    try:
        return torch.from_numpy(np.array(value, order="C"))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} holds {value!r:.60}, which is not an array of numbers. {_FORMS}") from error


def _label_array(labels: Any, name: str) -> np.ndarray:
    if isinstance(labels, Tensor):
        labels = labels.detach().cpu()
        return (labels.float() if labels.dtype in (torch.bfloat16, torch.float16) else labels).numpy()
    try:
        return np.asarray(labels)
    except ValueError as error:
        raise InputError(
            f"The labels of {name} differ in shape. Give each row one label or one 0/1 vector."
        ) from error


def _join(parts: list[Tensor]) -> Column:
    if len({part.shape[1:] for part in parts}) > 1:
        return [row for part in parts for row in part]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
