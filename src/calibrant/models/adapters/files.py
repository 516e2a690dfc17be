"""Read an adapter's folder, and put the adapter on its base model."""

import copy
import filecmp
import json
import os
import re
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from calibrant.core.errors import InputError
from calibrant.models.adapters.adapter import CONFIG, KINDS, PREFIX, WEIGHTS, Adapter, is_tuner, kind_of
from calibrant.models.adapters.posterior import POSTERIOR_FILE
from calibrant.models.loading import hub, huggingface, trained_task, weights
from calibrant.models.loading.quiet import quiet

SUBFOLDER = "adapter"
_RUN = "training.json"
_POOLED_HEAD = "head.output.weight"
_UNLIKELY_SIZE = 1009


def is_adapter_folder(model: object) -> bool:
    """Whether this is a folder with an adapter and no model of its own."""
    if not isinstance(model, str | os.PathLike):
        return False
    if not hub.holds(model, CONFIG):
        return False
    return not any(hub.folder_of(model, "model.safetensors*").glob("model*.safetensors*"))


def merged_adapter(model: object) -> str | Path | None:
    """If `finetune` wrote this folder, the adapter that it merged into the model and also kept apart."""
    if not isinstance(model, str | os.PathLike):
        return None
    merged = hub.holds(model, _RUN, "config.json", f"{SUBFOLDER}/{WEIGHTS}")
    return hub.inside(model, SUBFOLDER) if merged else None


@dataclass(frozen=True)
class AdapterFiles:
    """`shapes` names each stored tensor as the base model would."""

    source: str
    folder: Path
    config: dict[str, Any]
    shapes: dict[str, list[int]]

    @staticmethod
    def read(adapter: object) -> "AdapterFiles":
        if not isinstance(adapter, str | os.PathLike):
            raise InputError(
                f"adapter= is a {type(adapter).__name__}. Give its folder, or pass a PeftModel as the model."
            )
        source = hub.locate(adapter, "adapter", f"{CONFIG} and {WEIGHTS}")
        source = hub.locate(merged_adapter(source) or source)
        folder = hub.folder_of(source, CONFIG, WEIGHTS, POSTERIOR_FILE)
        if not (folder / CONFIG).is_file():
            raise InputError(f"{source} has no {CONFIG}. Give a folder written by PEFT's save_pretrained.")
        if not (folder / WEIGHTS).is_file():
            raise InputError(
                f"{source} has no {WEIGHTS}, and pickled weights are never loaded because they can run code. "
                "If you trust them, load the adapter with PEFT and call save_pretrained."
            )
        try:
            config = dict(json.loads((folder / CONFIG).read_bytes()))
            with safe_open(folder / WEIGHTS, "pt") as file:
                keys = file.keys()
                shapes = {_plain(key): file.get_slice(key).get_shape() for key in keys}
        except (OSError, ValueError, TypeError, SafetensorError) as error:
            raise InputError(f"The adapter {source} is damaged: {error}. Copy it again.") from error
        if kind_of(config) not in KINDS:
            raise InputError(
                f"{source} holds an adapter of the kind {kind_of(config)!r}, but only LoRA and VeRA are "
                "read. Merge it into its model with PEFT's merge_and_unload, and give that model."
            )
        return AdapterFiles(source, folder, config, shapes)

    @property
    def run(self) -> str | None:
        """The output of `finetune` that this adapter lies in, whose config and tokenizer it was trained with."""
        around = hub.inside(self.source, "..")
        return hub.locate(around) if str(merged_adapter(around)) == self.source else None

    @property
    def base_name(self) -> str:
        return str(self.config.get("base_model_name_or_path") or "")

    @property
    def base_revision(self) -> str | None:
        return self.config.get("revision") or None

    def own_base(self) -> str:
        if self.run is not None:
            return self.run
        try:
            return self.pinned(hub.locate(self.base_name))
        except InputError as error:
            raise InputError(
                f"The base model of the adapter {self.source} was not found: its config names "
                f"{self.base_name!r}. Give the base as the model, and this folder with --adapter. {error}"
            ) from error

    def pinned(self, base: Any) -> Any:
        """A base on the hub at the revision that the adapter was trained on, unless another was asked for."""
        free = isinstance(base, hub.Repository) and base.revision is None and base == self.base_name
        return hub.repository(base, self.base_revision) if free and self.base_revision else base

    def outputs(self, config: Any, *, trust_remote_code: bool) -> int | None:
        """The size of the classification head that the adapter brings for a base of this config, if any.

        Each family names its head in its own way, so an empty classifier is built to find it.
        """
        import transformers

        if _POOLED_HEAD in self.shapes:
            return self.shapes[_POOLED_HEAD][0]
        config = copy.deepcopy(config)
        config.num_labels = _UNLIKELY_SIZE
        build = getattr(transformers, huggingface.classifier_loader(config)).from_config
        try:
            with quiet(), torch.device("meta"):
                empty = build(config, trust_remote_code=trust_remote_code)
        except ValueError:  # The family has no classifier.
            return None
        head = (name for name, weight in empty.named_parameters() if weight.shape[:1] == (_UNLIKELY_SIZE,))
        return next((self.shapes[name][0] for name in head if name in self.shapes), None)

    def classes(self, config: Any, *, trust_remote_code: bool) -> list[str]:
        """What the model with this adapter was trained as. A head that the adapter replaces does not count."""
        replaced = self.outputs(config, trust_remote_code=trust_remote_code) is not None
        return [*trained_task.adapter_classes(self.config), *(() if replaced else config.architectures or ())]

    def load_base(
        self, source: str, loader: Callable[[Any], str] | None, *, trust_remote_code: bool
    ) -> nn.Module:
        """The base model as a classifier, or by `loader`. The adapter must bring each weight that it lacks."""
        from calibrant.models import pooled

        is_pooled = loader is None and _POOLED_HEAD in self.shapes
        loader = pooled.backbone_loader if is_pooled else loader or huggingface.classifier_loader
        with torch.random.fork_rng([]):  # A new head's first weights are drawn from the global generator.
            module, absent, misfit = huggingface.load_weights(
                source,
                loader,
                partial(self._describe_head, trust_remote_code),
                trust_remote_code=trust_remote_code,
            )
            module = pooled.PooledClassifier(module).eval() if is_pooled else module
        if random := [key for key in (*absent, *misfit) if "backbone." * is_pooled + key not in self.shapes]:
            raise InputError(
                f"Neither {source} nor the adapter {self.source} holds weights for {', '.join(random[:4])}, so "
                "the outputs would be random. Give an adapter that has the head in modules_to_save, or the "
                "base model that it was trained on."
            )
        return module

    def _describe_head(self, trust_remote_code: bool, config: Any) -> None:
        """PEFT saves no label names, so they come from a config.json that lies with the adapter."""
        if (outputs := self.outputs(config, trust_remote_code=trust_remote_code)) is None:
            return
        if config.num_labels != outputs:
            config.num_labels, config.problem_type = outputs, None
            trained_task.forget_activation(config)
        if (file := hub.folder_of(self.run or self.source, "config.json") / "config.json").is_file():
            stored = json.loads(file.read_bytes())
            if len(stored.get("id2label", ())) == outputs:
                config.id2label = {int(index): name for index, name in stored["id2label"].items()}
                config.label2id = {name: index for index, name in config.id2label.items()}
            config.problem_type = stored.get("problem_type", config.problem_type)

    def attach(self, base: Any, name: str) -> Adapter:
        """Put the adapter on a copy of `base`, which shares every weight that the adapter does not replace."""
        import peft

        module = weights.private_copy(base)
        for key, parameter in module.named_parameters(remove_duplicate=False):
            if key in self.shapes:
                parameter.data = parameter.data.clone()
        try:
            with torch.random.fork_rng([]), quiet(), warnings.catch_warnings(action="ignore"):
                torch.default_generator.manual_seed(0)  # Fast PiSSA changes the base by a randomised SVD.
                self._fit_vocabulary(module)
                config = peft.PeftConfig.from_pretrained(str(self.folder))
                config.inference_mode = True
                wrapper = peft.get_peft_model(module, config)
                report = wrapper.load_adapter(str(self.folder), "default", torch_device="cpu")
        except (ValueError, KeyError, RuntimeError, TypeError, AttributeError) as error:
            lines = str(error).strip().splitlines() or [type(error).__name__]
            raise self._misfit(name, lines[len(lines) > 1].strip().rstrip(".")[:240]) from error
        self._check_keys(name, report.missing_keys, report.unexpected_keys)
        own = merged_adapter(name)
        if own is not None and filecmp.cmp(
            hub.folder_of(own) / WEIGHTS, self.folder / WEIGHTS, shallow=False
        ):
            _take_out_of_base(module)
        return Adapter(wrapper.eval(), self.source, self.folder)

    def _fit_vocabulary(self, module: Any) -> None:
        """An adapter that was trained with added tokens brings its own embeddings."""
        if huggingface.reads_tokens(module):
            table = module.get_input_embeddings()
            path = next(path for path, part in module.named_modules() if part is table)
            if (size := self.shapes.get(f"{path}.weight", table.weight.shape)[0]) != len(table.weight):
                module.resize_token_embeddings(size, mean_resizing=False)

    def _check_keys(self, name: str, missing: Collection[str], unexpected: Collection[str]) -> None:
        # With bias="all", PEFT stores the head's bias again under names that it cannot load.
        twice = r"modules_to_save|original_module"
        if unexpected := [key for key in unexpected if not re.search(twice, key)]:
            raise self._misfit(name, f"the model has no place for {_plain(min(unexpected))}")
        if missing := [key for key in missing if not re.search(r"vera_[AB]\b|monteclora", key)]:
            raise self._misfit(name, f"it holds no weights for {_plain(min(missing))}")

    def _misfit(self, name: str, reason: str) -> InputError:
        named = f" ({self.base_name})" if self.base_name else ""
        return InputError(
            f"The adapter {self.source} does not fit {name}: {reason}. Give the model that it was trained "
            f"on{named}."
        )


def _plain(key: str) -> str:
    return key.removeprefix(PREFIX).replace(".base_layer.", ".")


def _take_out_of_base(module: nn.Module) -> None:
    """W₀ = W − sBA, for a model with the adapter merged in.

    Products of float32 numbers are exact in float64, and they are summed in a fixed order. So W₀, and with it
    the fingerprint, is the same on every machine.
    """
    layers: list[Any] = [layer for layer in module.modules() if is_tuner(layer)]
    for layer in layers:
        a, b = (part["default"].weight.detach().double() for part in (layer.lora_A, layer.lora_B))
        update = a.new_zeros(len(b), a.shape[1])
        for column, row in zip(b.T, a, strict=True):
            update += torch.outer(column, row)
        update *= layer.scaling["default"]
        weight = layer.get_base_layer().weight
        weight.data = (weight.data.double() - (update.T if layer.fan_in_fan_out else update)).to(weight.dtype)
