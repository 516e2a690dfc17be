"""The low-rank adapter layers of a PEFT model, each read as W = W₀ + sBA.

Hooks add to the layers' outputs, so the weights, which the user shares, never change.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from calibrant.core.encoded import Inputs
from calibrant.core.errors import NotApplicable
from calibrant.models.adapters.adapter import is_tuner
from calibrant.models.internals.interior import Interior, hooked
from calibrant.models.loading.weights import widened

_PLAIN_VARIANTS = ("MontecloraLinearVariant", "MiCALinearVariant", "VeloraLinearVariant")
"""They differ from LoRA only in training."""


@dataclass(frozen=True, eq=False)
class AdapterLayer:
    """`module` is PEFT's layer, which computes W₀x + sBAx. `dropout` is the rate that it was trained with.

    `a` is (rank, inputs) and `b` is (outputs, rank), whichever way the base layer stores its weight. They are
    on the model's device in float32 or better, and may share its memory: never write to them.
    """

    name: str
    module: nn.Module
    a: Tensor
    b: Tensor
    scale: float
    dropout: float

    def update(self, x: Tensor) -> Tensor:
        """sBAx."""
        return F.linear(F.linear(x, self.a) * self.scale, self.b)


def adapter_layers(module: nn.Module) -> list[AdapterLayer]:
    """The active adapter's layers, in the order of `named_modules`.

    Raises NotApplicable if there are none, or if one is not of the form W₀ + sBA on a linear layer.
    """
    tuners = ((name, part) for name, part in module.named_modules() if is_tuner(part))
    found = [layer for name, part in tuners if (layer := _read(name, part)) is not None]
    if not found:
        raise NotApplicable("The model has no LoRA or VeRA layers. Give an adapter with --adapter.")
    return found


def _read(name: str, part: Any) -> AdapterLayer | None:
    if part.disable_adapters:
        return None
    family, kind = type(part).__module__.split(".")[-2], type(part).__name__
    if family == "trainable_tokens":  # Rows of an embedding that were trained beside the adapter.
        return None
    if family not in ("lora", "vera") or "Linear" not in kind:
        raise _refusal(name, f"PEFT's {family}.{kind}")
    held = part.lora_A if family == "lora" else part.vera_lambda_d
    active = [adapter for adapter in part.active_adapters if adapter in held]
    if not active:
        return None
    if len(active) > 1:
        raise NotApplicable(f"{name} has {len(active)} active adapters: {', '.join(active)}. Activate one.")
    a, b, scale, dropout = _lora(name, part, active[0]) if family == "lora" else _vera(part, active[0])
    return AdapterLayer(
        name, part, widened(a.detach()), widened(b.detach()), scale, getattr(dropout, "p", 0.0)
    )


def _lora(name: str, part: Any, adapter: str) -> tuple[Tensor, Tensor, float, nn.Module]:
    """PEFT's `scaling` is α/r, or α/√r for rsLoRA."""
    variant = type(part.lora_variant[adapter]).__name__ if adapter in part.lora_variant else None
    if variant is not None and variant not in _PLAIN_VARIANTS:
        raise _refusal(name, variant.removesuffix("LinearVariant").replace("ora", "oRA"))
    a, b = part.lora_A[adapter].weight, part.lora_B[adapter].weight
    return a, b, float(part.scaling[adapter]), part.lora_dropout[adapter]


def _vera(part: Any, adapter: str) -> tuple[Tensor, Tensor, float, nn.Module]:
    """VeRA's update is diag(λ_b) B diag(λ_d) A with A and B frozen. Both diagonals are folded into B."""
    rows, columns = widened(part.vera_lambda_b[adapter]), widened(part.vera_lambda_d[adapter])
    a = part.vera_A[adapter][:, : part.in_features].to(rows.device)
    b = part.vera_B[adapter][: part.out_features].to(rows)
    return a, rows[:, None] * b * columns, 1.0, part.vera_dropout[adapter]


def _refusal(name: str, kind: str) -> NotApplicable:
    return NotApplicable(
        f"The adapter layer {name} is {kind}, which this method cannot perturb. It takes LoRA, rsLoRA and VeRA "
        "on linear layers."
    )


def adding(
    layers: Sequence[AdapterLayer], extra: Callable[[int, Tensor], Tensor]
) -> AbstractContextManager[None]:
    """Add `extra(index, x)` to the output of each of these layers. x is its input, in the dtype of its `a`."""

    def add(index: int, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + extra(index, args[0].to(layers[index].a.dtype)).to(output.dtype)

    return hooked([layer.module for layer in layers], add)


def shifting(
    layers: Sequence[AdapterLayer], shifts: Sequence[tuple[Tensor, Tensor | None]]
) -> AbstractContextManager[None]:
    """Run each layer with A + ΔA and B + ΔB, from its pair in `shifts`. A ΔB of None leaves B as it is."""

    def difference(index: int, x: Tensor) -> Tensor:
        layer, (shift_a, shift_b) = layers[index], shifts[index]
        moved = F.linear(x, shift_a.to(x)) * layer.scale
        change = F.linear(moved, layer.b)
        if shift_b is None:
            return change
        return change + F.linear(F.linear(x, layer.a) * layer.scale + moved, shift_b.to(x))

    return adding(layers, difference)


def by_row(values: Tensor, rows: int) -> Tensor:
    """A layer's inputs or outputs as (rows, positions, size). See `check_rows_first`."""
    return values.reshape(rows, -1, values.shape[-1])


def check_rows_first(inside: Interior, layers: Sequence[AdapterLayer], sample: Inputs) -> None:
    """Raise NotApplicable unless each layer's input holds one row's tokens after another's."""

    def inputs_of(rows: list[int]) -> list[tuple[int, Tensor]]:
        seen = []

        def keep(index: int, x: Tensor) -> Tensor:
            seen.append((index, x))
            return x.new_zeros(())

        with adding(layers, keep):
            inside.logits(
                inside.network.place(inside.network.rows(sample.take(rows)).batch(range(len(rows))))
            )
        return seen

    for (index, one), (_, two) in zip(inputs_of([0]), inputs_of([0, 0]), strict=False):
        if two.shape != (2 * len(one), *one.shape[1:]):
            raise NotApplicable(
                f"The input of the adapter layer {layers[index].name} does not have the rows along its first "
                "axis, so this method cannot tell them apart."
            )
