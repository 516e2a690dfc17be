"""The posterior that training left beside a LoRA adapter: its file, and draws from it.

The adapter's own A (rank, inputs) and B (outputs, rank) are the mean. A draw is a shift of each, by the name
`<layer>.lora_A` or `<layer>.lora_B`, where the layer's path is that in the model without PEFT's wrapper.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from calibrant.core.errors import InputError
from calibrant.core.records import Record

FORMAT = 1
POSTERIOR_FILE = "posterior.safetensors"
_PEFT_PREFIX, _PEFT_SAMPLER = "base_model.model.", ".lora_monteclora_sampler."

Normal = Callable[[str, Sequence[int]], Tensor]
"""Standard normal values of a shape, in float32 on the CPU. Those under different keys are independent."""


class AdapterPosterior(Record, ABC):
    """Each field holds a tensor for each uncertain matrix."""

    variant: ClassVar[str]

    @property
    def names(self) -> list[str]:
        """The uncertain matrices, in the order in which they are drawn."""
        return sorted(next(iter(vars(self).values())))

    def fits(self, shapes: dict[str, torch.Size]) -> bool:
        """Whether it is for the adapter whose matrices have these shapes."""
        if not {name for name in shapes if name.endswith("_A")} <= set(self.names) <= set(shapes):
            return False
        return all(
            shift.shape == shapes[name]
            for name, shift in self.draw(shapes, lambda _, shape: torch.zeros(shape)).items()
        )

    @abstractmethod
    def draw(self, shapes: dict[str, torch.Size], normal: Normal) -> dict[str, Tensor]:
        """A shift with a mean of zero for each matrix, on the CPU."""

    def write(self, folder: Path) -> None:
        tensors = {
            f"{field}/{name}": tensor.detach().to("cpu", copy=True).contiguous()
            for field, values in vars(self).items()
            for name, tensor in values.items()
        }
        about = json.dumps({"format": FORMAT, "variant": self.variant})
        save_file(tensors, folder / POSTERIOR_FILE, {"calibrant": about})


@dataclass(frozen=True)
class BlobPosterior(AdapterPosterior, tag="adapter-blob-posterior"):
    """Independent entries: the shift is std ∘ z."""

    std: dict[str, Tensor]
    variant: ClassVar[str] = "blob"

    def draw(self, shapes: dict[str, torch.Size], normal: Normal) -> dict[str, Tensor]:
        return {name: self.std[name] * normal(name, self.std[name].shape) for name in self.names}


@dataclass(frozen=True)
class SwagPosterior(AdapterPosterior, tag="adapter-swag-posterior"):
    """The shift is std ∘ z₁ + Δᵀz₂ / sqrt(K − 1). Δ holds the K `deviations`, and all matrices share z₂."""

    std: dict[str, Tensor]
    deviations: dict[str, Tensor]
    variant: ClassVar[str] = "swag-lora"

    def draw(self, shapes: dict[str, torch.Size], normal: Normal) -> dict[str, Tensor]:
        count = len(self.deviations[self.names[0]])
        shared = normal("deviations", (count,)) / math.sqrt(count - 1)
        return {
            name: self.std[name] * normal(name, self.std[name].shape)
            + torch.tensordot(shared, self.deviations[name], 1)
            for name in self.names
        }


@dataclass(frozen=True)
class MontecloraPosterior(AdapterPosterior, tag="adapter-monteclora-posterior"):
    """The noise of PEFT's sampler, drawn repeatably: the shift of A is η Σₖ wₖZₖ, with η as `strength`.

    Row i of each Zₖ is normal with the variance max(scaleᵢ² χ², 0.001), where χ² has `rank` degrees of freedom:
    the diagonal of a Wishart draw. w is the softmax of a Gaussian that approximates Dirichlet(`concentration`).
    """

    scale: dict[str, Tensor]
    concentration: dict[str, Tensor]
    strength: dict[str, Tensor]
    variant: ClassVar[str] = "monteclora"

    def draw(self, shapes: dict[str, torch.Size], normal: Normal) -> dict[str, Tensor]:
        shifts = {}
        for name in self.names:
            scale, alpha = self.scale[name], self.concentration[name]
            rank, count = len(scale), len(alpha)
            variance = (scale.square() * normal(f"{name} variance", (rank, rank)).square().sum(1)).clamp_min(
                1e-3
            )
            spread = ((1 - 2 / count) / alpha + (1 / alpha).sum() / count**2).clamp_min(0).sqrt()
            weights = (alpha.log() + spread * normal(f"{name} weights", (count,))).softmax(0)
            # Given w, the weighted sum of the Zₖ is one normal draw times the norm of w.
            std = self.strength[name] * weights.norm() * variance.sqrt()
            shifts[name] = std[:, None] * normal(name, (rank, shapes[name][1]))
        return shifts


_KINDS: dict[str, Any] = {kind.variant: kind for kind in (BlobPosterior, SwagPosterior, MontecloraPosterior)}


def read_posterior(folder: Path) -> AdapterPosterior | None:
    """None for a plain adapter. A MonteCLoRA adapter that was trained with PEFT alone is read as PEFT saved it."""
    path = folder / POSTERIOR_FILE
    if not path.is_file():
        return _read_peft_monteclora(folder)
    try:
        with safe_open(path, "pt") as stored:
            about = json.loads(stored.metadata()["calibrant"])
            if about["format"] > FORMAT or about["variant"] not in _KINDS:
                raise InputError(f"{path} was written by a newer calibrant. Upgrade this one.")
            kind = _KINDS[about["variant"]]
            names = {key.partition("/")[2] for key in stored.keys()}  # noqa: SIM118
            return kind(
                **{
                    field.name: {name: stored.get_tensor(f"{field.name}/{name}").clone() for name in names}
                    for field in fields(kind)
                }
            )
    except (OSError, SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is damaged. Restore it, or train the adapter again.") from error


def _read_peft_monteclora(folder: Path) -> MontecloraPosterior | None:
    config = json.loads((folder / "adapter_config.json").read_text(encoding="utf-8")).get("monteclora_config")
    if not config:
        return None
    found: dict[str, dict[str, Tensor]] = {"std_prior": {}, "expert_weights_prior": {}}
    with safe_open(folder / "adapter_model.safetensors", "pt") as stored:
        for key in stored.keys():  # noqa: SIM118
            layer, sampler, rest = key.removeprefix(_PEFT_PREFIX).partition(_PEFT_SAMPLER)
            if sampler and (part := rest.rpartition(".")[2]) in found:
                found[part][f"{layer}.lora_A"] = stored.get_tensor(key).float().exp()
    strength = {name: torch.tensor(float(config["sample_scaler"])) for name in found["std_prior"]}
    return (
        MontecloraPosterior(found["std_prior"], found["expert_weights_prior"], strength) if strength else None
    )
