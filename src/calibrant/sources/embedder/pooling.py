"""From a model's last states to its embedding, as the files of Sentence Transformers describe it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from calibrant.core.errors import InputError
from calibrant.core.records import Record
from calibrant.data.formats.objects import load_json
from calibrant.models.loading import hub, huggingface

_MODULES, _LIMITS = "modules.json", "sentence_bert_config.json"
_PRETRAINED = ("ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")
# Each mode's flag in an older config, in the order in which several are joined.
_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Pooling(Record, tag="pooling"):
    modes: tuple[str, ...] = ("mean",)

    def __call__(self, states: Tensor, real: Tensor) -> Tensor:
        """`states` is (rows, tokens, width), and `real` is 0 at padding, which may be on either side."""
        return torch.cat([_pooled(mode, states, real) for mode in self.modes], 1)


def _pooled(mode: str, states: Tensor, real: Tensor) -> Tensor:
    if mode == "max":
        return states.masked_fill(real[..., None] == 0, -1e9).amax(1)
    place, count = real.cumsum(1) * real, real.sum(1, keepdim=True).clamp_min(1)
    weights = {"cls": place == 1, "lasttoken": place == count, "weightedmean": place}.get(mode, real).to(
        states
    )
    total = count.sqrt() if mode == "mean_sqrt_len_tokens" else weights.sum(1, keepdim=True).clamp_min(1)
    return (states * weights[..., None]).sum(1) / total


@dataclass(frozen=True)
class Dense(Record, tag="dense"):
    weight: Tensor
    bias: Tensor | None
    tanh: bool


@dataclass(frozen=True)
class Embedding(Record, tag="embedding"):
    """The model applies `pool`. Calling this does the rest."""

    pool: Pooling
    layers: tuple[Dense, ...] = ()
    normalised: bool = False

    def __call__(self, pooled: Tensor) -> Tensor:
        for layer in self.layers:
            pooled = F.linear(
                pooled, layer.weight.to(pooled), None if layer.bias is None else layer.bias.to(pooled)
            )
            pooled = pooled.tanh() if layer.tanh else pooled
        return F.normalize(pooled, dim=-1) if self.normalised else pooled

    def __str__(self) -> str:
        return f"{'normalised ' * self.normalised}{' and '.join(self.pool.modes)} embedding"


def has_no_head(model: Any, trust_remote_code: bool) -> bool:
    """Whether it is a bare text model, or one that was trained only to fill in words."""
    if not isinstance(model, str):
        names = [type(model).__name__] if huggingface.reads_tokens(model) else []
    elif hub.holds(model, "config.json") and not _has_pooled_head(model):
        config = huggingface.load_config(model, trust_remote_code=trust_remote_code)
        names = (config.architectures or []) if hasattr(config, "vocab_size") else []
    else:
        return False
    return are_headless(names)


def are_headless(classes: Sequence[str]) -> bool:
    return bool(classes) and all(
        name.endswith(_PRETRAINED) or (name.endswith("Model") and "Head" not in name) for name in classes
    )


def _has_pooled_head(model: str) -> bool:
    from calibrant.models.pooled import HEAD_FILE  # It imports transformers.

    return hub.holds(model, HEAD_FILE)


def read_embedding(model: Any) -> tuple[Embedding, int | None]:
    """And the most tokens that it was meant to read. A model that says nothing gets the mean of its states."""
    if not (isinstance(model, str) and hub.holds(model, _MODULES)):
        return Embedding(Pooling()), None
    pool, layers, normalised = Pooling(), [], False
    for module in load_json(hub.folder_of(model, _MODULES) / _MODULES):
        kind, path = module["type"].rpartition(".")[2], module["path"]
        if kind in ("Pooling", "Dense"):
            folder = hub.folder_of(model, f"{path}/config.json", f"{path}/model.safetensors") / path
            config = load_json(folder / "config.json")
        if kind == "Pooling":
            pool = Pooling(_modes(config, model))
        elif kind == "Dense" and not normalised:
            activation = config.get("activation_function", "Tanh").rpartition(".")[2]
            if activation not in ("Tanh", "Identity") or not (folder / "model.safetensors").is_file():
                raise _unknown(model, f"a dense layer that is pickled or ends in {activation}")
            weights = load_file(folder / "model.safetensors")
            layers.append(Dense(weights["linear.weight"], weights.get("linear.bias"), activation == "Tanh"))
        elif kind == "Normalize":
            normalised = True
        elif kind != "Transformer":
            raise _unknown(model, f"a {kind} module")
    limits = load_json(hub.folder_of(model, _LIMITS) / _LIMITS) if hub.holds(model, _LIMITS) else {}
    return Embedding(pool, tuple(layers), normalised), limits.get("max_seq_length")


def _modes(config: dict[str, Any], model: str) -> tuple[str, ...]:
    named = config.get("pooling_mode") or [
        mode for mode, flag in _FLAGS.items() if config.get(f"pooling_mode_{flag}")
    ]
    modes = (named,) if isinstance(named, str) else tuple(named)
    if not modes or not set(modes) <= _FLAGS.keys():
        raise _unknown(model, f"the pooling {named!r}")
    return modes


def _unknown(model: str, part: str) -> InputError:
    return InputError(
        f"{model} makes its embedding with {part}, which calibrant cannot run. Give another model."
    )
