"""The Laplace posterior of some linear layers, (H + τI)⁻¹, with H the Gauss-Newton matrix of the summed loss.

H = Σ JᵀΛJ needs no labels. With Λ = E[uuᵀ], backpropagating u gives a gradient gₜ at the layer's output for
each token, whose input is φₜ, and the weights' gradient is Σₜ gₜφₜᵀ.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from calibrant.core.encoded import Inputs, with_intercept
from calibrant.core.errors import NotApplicable
from calibrant.core.likelihood import Likelihood
from calibrant.methods.blocks.layers import Layer
from calibrant.methods.blocks.posterior import LayerPosterior
from calibrant.methods.gauss_newton import add_squared_gradients, hessian_root_product
from calibrant.methods.posterior.curvature import MEMORY_GIB, kronecker, needed_gib
from calibrant.methods.posterior.landscape import best_precision
from calibrant.models.internals.interior import Interior, hooked
from calibrant.models.running.batching import Batch

_WIDEST_EXACT = 4  # logits; each costs a backward pass


class _DiagonalSum:
    """Σ over rows of (Σₜ gₜφₜᵀ)²."""

    def __init__(self, outputs: int, inputs: int, like: Tensor) -> None:
        self.total = like.new_zeros(outputs, inputs)

    def add(self, gradient: Tensor, design: Tensor) -> None:
        add_squared_gradients(self.total, gradient, design)

    def decompose(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.total.cpu(), None, None


class _KroneckerSum:
    """Σ ggᵀ ⊗ φφᵀ over all tokens ≈ (Σ ggᵀ) ⊗ (Σ ‖g‖²φφᵀ)/Σ‖g‖².

    The weights ‖g‖² keep the trace exact, and give no say to padding or to tokens that the head never reads.
    """

    def __init__(self, outputs: int, inputs: int, like: Tensor) -> None:
        self.outputs, self.inputs = like.new_zeros(outputs, outputs), like.new_zeros(inputs, inputs)

    def add(self, gradient: Tensor, design: Tensor) -> None:
        sizes = torch.linalg.vector_norm(gradient, dim=-1)
        g, x = gradient[sizes > 0], design[sizes > 0] * sizes[sizes > 0][:, None]
        self.outputs.addmm_(g.T, g)
        self.inputs.addmm_(x.T, x)

    def decompose(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        outputs, inputs = self.outputs.cpu().double(), self.inputs.cpu().double()
        found = kronecker(outputs, inputs / outputs.trace().clamp_min(1e-300), self.outputs)
        return found.eigenvalues, found.output_basis, found.input_basis


def kronecker_obstacle(outputs: Mapping[Layer, Tensor]) -> str | None:
    for layer, chosen in outputs.items():
        if (needed := needed_gib("kronecker", len(chosen), layer.stored.shape[1])) > MEMORY_GIB:
            return f"The Kronecker factors of {layer.name} need {needed:,.1f} GiB. Use curvature='diagonal'."
    return None


def fit_curvatures(
    inside: Interior,
    inputs: Inputs,
    outputs: Mapping[Layer, Tensor],
    likelihood: Likelihood,
    structure: str,
    signs: Tensor,
) -> list[LayerPosterior]:
    """Each layer's H, with its eigenvalues as `spectrum`. `signs`, ±1, has a row of logits for each input."""
    kind = _KroneckerSum if structure == "kronecker" else _DiagonalSum
    sums = {
        layer: kind(len(chosen), layer.stored.shape[1] + (layer.bias is not None), layer.matrix(slice(0)))
        for layer, chosen in outputs.items()
    }
    for index, batch in inside.batches(inputs):
        for layer, gradient, design in _gradients(inside, batch, outputs, likelihood, signs[index]):
            sums[layer].add(gradient, design)
    found = [LayerPosterior(layer.index, outputs[layer], *total.decompose()) for layer, total in sums.items()]
    if not all(part.spectrum.isfinite().all() for part in found):
        raise NotApplicable("The model's gradients are not finite. Run a half-precision model in float32.")
    return found


def _gradients(
    inside: Interior, batch: Batch, outputs: Mapping[Layer, Tensor], likelihood: Likelihood, signs: Tensor
) -> Iterator[tuple[Layer, Tensor, Tensor]]:
    """g and φ of each layer, for each u. A layer that runs twice has the tokens of both calls."""
    designs: dict[Layer, list[Tensor]] = {}
    handles: list[tuple[Layer, Tensor]] = []

    def tap(index: int, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        layer = list(outputs)[index]
        x = args[0].detach().reshape(-1, args[0].shape[-1]).to(layer.dtype)
        designs.setdefault(layer, []).append(x.clone() if layer.bias is None else with_intercept(x))
        handles.append((layer, output.new_zeros(()).expand_as(output).requires_grad_()))
        return output + handles[-1][1]

    def by_row(parts: list[Tensor], rows: int) -> Tensor:
        if any(len(part) % rows for part in parts):  # The rows are mixed, so each token counts as one.
            return torch.cat(parts)[:, None]
        return torch.cat([part.unflatten(0, (rows, -1)) for part in parts], 1)

    with hooked([layer.module for layer in outputs], tap, prepend=True):
        logits = inside.logits(batch, differentiable=True)
    joined = {layer: by_row(parts, len(batch)) for layer, parts in designs.items()}
    for direction in _directions(likelihood, logits.detach().cpu(), signs):
        found = torch.autograd.grad(
            logits, [h for _, h in handles], direction.to(logits), retain_graph=True, materialize_grads=True
        )
        for layer, design in joined.items():
            own = [
                g.reshape(-1, g.shape[-1]) for g, (of, _) in zip(found, handles, strict=True) if of is layer
            ]
            yield layer, by_row([g[:, outputs[layer]].to(design) for g in own], len(batch)), design


def _directions(likelihood: Likelihood, logits: Tensor, signs: Tensor) -> Tensor:
    """Vectors u = Lε, where LLᵀ = Λ: one for each column of L if there are few, and else one of random signs.

    Labels drawn from the model would do too, but a confident model nearly always draws its own answer, which
    leaves a few rows to say everything.
    """
    width = logits.shape[1]
    noise = torch.eye(width)[:, None] if width <= _WIDEST_EXACT else signs[None]
    return hessian_root_product(likelihood, logits, noise.to(logits))


def evidence_precision(eigenvalues: list[Tensor], outputs: Mapping[Layer, Tensor]) -> float:
    """The τ of a prior N(0, I/τ) that maximises the Laplace evidence at the model's weights."""
    norm = sum(layer.matrix(chosen).square().sum().item() for layer, chosen in outputs.items())
    return best_precision(torch.cat([part.flatten() for part in eigenvalues]), lambda tau: -tau * norm)
