"""A LoRA or VeRA adapter, kept unmerged in PEFT's own layers. PEFT is imported only when one is used."""

import copy
import re
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from calibrant.models.inputs import hash_tensors
from calibrant.models.loading import weights
from calibrant.models.loading.writing import as_os_error, open_up_weights

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
KINDS = ("LORA", "VERA")
PREFIX = "base_model.model."
"""What a PeftModel puts before the names of its base model's parts."""
_NOT_BASE = re.compile(r"(^|\.)(lora_|vera_|trainable_tokens_|modules_to_save\.|original_module\.)")


@dataclass(frozen=True)
class Adapter:
    """`wrapper` is the PeftModel. `source` is a hub name or a folder, and `folder` is where its files are."""

    wrapper: Any
    source: str | None = None
    folder: Path | None = None

    @staticmethod
    def within(model: Any) -> "Adapter | None":
        """That of a PeftModel which runs exactly one LoRA or VeRA adapter, unmerged."""
        peft = sys.modules.get("peft.peft_model")
        if peft is None or not isinstance(model, peft.PeftModel):
            return None
        if len(model.active_adapters) != 1 or kind_of(vars(model.active_peft_config)) not in KINDS:
            return None
        idle = any(layer.merged or layer.disable_adapters for layer in model.modules() if is_tuner(layer))
        return None if idle else Adapter(model)

    @property
    def module(self) -> Any:
        """The base model, with the adapter's layers in it."""
        return self.wrapper.get_base_model()

    @cached_property
    def fingerprints(self) -> tuple[str, str]:
        """Of the base and of the adapter, when first asked for."""
        return self.current_fingerprints()

    def current_fingerprints(self) -> tuple[str, str]:
        """A head that the adapter replaces is no part of the base, since it may be random."""
        name, state = self.wrapper.active_adapters[0], self.module.state_dict()
        base = (value for key, value in state.items() if not _NOT_BASE.search(key))
        own = [value for _, value in sorted(self._state().items())]
        layers = (layer for layer in self.module.modules() if is_tuner(layer))
        settings = [getattr(layer, "scaling", {}).get(name, 0) for layer in layers]
        settings.append(getattr(self.wrapper.active_peft_config, "projection_prng_key", 0))
        own.append(torch.tensor(settings, dtype=torch.float64))
        return hash_tensors(map(weights.widened, base)), hash_tensors(map(weights.widened, own))

    def _state(self) -> dict[str, Tensor]:
        from peft import get_peft_model_state_dict

        name = self.wrapper.active_adapters[0]
        with warnings.catch_warnings(action="ignore"):
            return get_peft_model_state_dict(self.wrapper, adapter_name=name, save_embedding_layers=False)

    def base(self) -> Any:
        """A copy of the base model without the adapter's layers, and with the adapter's head."""
        wrapper: Any = weights.private_copy(self.wrapper)
        return wrapper.unload()

    def save(self, folder: Path) -> None:
        """Write PEFT's two files, for a base that `base` gave."""
        config = copy.deepcopy(self.wrapper.active_peft_config)
        if hasattr(config, "init_lora_weights"):
            config.init_lora_weights = True  # PiSSA and its like would change the base a second time.
        config.inference_mode = True
        with warnings.catch_warnings(action="ignore"):
            config.save_pretrained(folder)
        state = self._state().items()
        copies = {key: value.cpu().clone(memory_format=torch.contiguous_format) for key, value in state}
        with as_os_error(folder):
            save_file(copies, folder / WEIGHTS, {"format": "pt"})
        open_up_weights(folder / CONFIG)


def kind_of(config: Mapping[str, Any]) -> Any:
    """Activated LoRA counts as a kind of its own, since its layers do nothing outside a PeftModel."""
    return "ALORA" if config.get("alora_invocation_tokens") else config.get("peft_type")


def is_tuner(module: object) -> bool:
    """Whether this is one of PEFT's layers around a layer of the base model."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and isinstance(module, tuners.BaseTunerLayer)


def is_linear(module: Any) -> bool:
    """A quantised layer does not count, as its `weight` is not the matrix that it applies."""
    layer = module.get_base_layer() if is_tuner(module) else module
    return isinstance(layer, nn.Linear) and not weights.is_packed(layer.weight)


def linear_weights(layer: Any, rows: list[int] | slice) -> tuple[Tensor, Tensor]:
    """These rows of a linear layer's weight, with any adapter's update, and of its bias."""
    weight, bias = layer.weight[rows], layer.bias
    for name in layer.active_adapters if is_tuner(layer) else ():
        if name in getattr(layer, "r", ()) and not (layer.merged or layer.disable_adapters):
            weight = weight + layer.get_delta_weight(name)[rows]
    return weight, weight.new_zeros(len(weight)) if bias is None else bias[rows]
