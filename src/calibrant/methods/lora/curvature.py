"""Low-rank Kronecker curvature of an adapter's matrices, and the covariance that it gives the logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.core.encoded import Inputs
from calibrant.core.likelihood import Likelihood
from calibrant.core.records import Record
from calibrant.methods.gauss_newton import hessian_root_product
from calibrant.methods.lora.gradients import AdapterGradients
from calibrant.methods.lora.noise import fixed_normal
from calibrant.models.adapters.lora import adapter_layers
from calibrant.models.internals.interior import Interior

_PROBES = 4  # backward passes for each row: exact up to this many outputs, and an unbiased estimate beyond
_OVERSAMPLING = 16
_VALUES_AT_ONCE = 2**26


@dataclass(frozen=True)
class AdapterFactor(Record, tag="adapter-factor"):
    """One matrix's curvature: eigenvalue `values[i, j]` along wide[:, i] narrow[:, j]ᵀ, and 0 elsewhere."""

    wide: Tensor  # (size, kept)
    narrow: Tensor  # (rank, rank)
    values: Tensor  # (kept, rank)


class _Moment:
    """M = Σ vvᵀ, held as MΩ for a fixed orthonormal Ω. That is a plain sum, so batching cannot change it."""

    def __init__(self, key: str, like: Tensor, columns: int) -> None:
        size = like.shape[-1]
        normal = fixed_normal(key, (size, min(size, columns)), torch.zeros((), dtype=torch.float64))
        self.test = torch.linalg.qr(normal).Q.to(like)
        self.sketch = torch.zeros_like(normal)

    def add(self, vectors: Tensor) -> None:
        vectors = vectors.flatten(0, -2)
        self.sketch += (vectors.T @ (vectors @ self.test)).cpu()

    def top(self, count: int) -> tuple[Tensor, Tensor]:
        """The leading eigenvectors and eigenvalues of Nyström's MΩ(ΩᵀMΩ)⁺ΩᵀM, which is M if Ω is square."""
        values, vectors = torch.linalg.eigh(self.test.cpu().double().T @ self.sketch)
        solid = values > 10 * torch.finfo(self.test.dtype).eps * values[-1]
        root = self.sketch @ vectors * torch.where(solid, values.rsqrt(), 0.0)
        basis, singular, _ = torch.linalg.svd(root, full_matrices=False)
        return basis[:, :count].to(self.test.dtype).contiguous(), singular[:count].square()


def fit_factors(
    inside: Interior, inputs: Inputs, likelihood: Likelihood, kept: int, seed: int
) -> tuple[AdapterFactor, ...]:
    """H ≈ mean(aaᵀ) ⊗ Σ ggᵀ for A and then B of each layer, from their inputs a and output gradients g.

    This is KFAC (Martens and Grosse 2015) for the Gauss-Newton matrix of the summed loss, so it reads no label.
    Every position that has a gradient counts, which leaves out padding. The wide factor keeps `kept` directions.
    """
    layers = adapter_layers(inside.module)
    moments = [
        [
            _Moment(f"laplace/{seed}/{index}/{side}", like, max(_OVERSAMPLING * kept, len(layer.a)))
            for side, like in enumerate((layer.a, layer.b, layer.b.T, layer.b))
        ]
        for index, layer in enumerate(layers)
    ]
    positions = [0] * len(layers)
    for rows, batch in inside.batches(inputs):
        trace = AdapterGradients(inside, layers, batch)
        live = [x.new_zeros(x.shape[:2], dtype=torch.bool) for x in trace.inputs]
        for direction in _probes(likelihood, trace.logits.double(), rows, seed):
            for index, g in enumerate(trace.backward(direction)):
                live[index] |= g.ne(0).any(-1)
                moments[index][1].add(g @ layers[index].b * layers[index].scale)
                moments[index][2].add(g)
        for index, (layer, x) in enumerate(zip(layers, trace.inputs, strict=True)):
            moments[index][0].add(x[live[index]])
            moments[index][3].add(x[live[index]] @ layer.a.T * layer.scale)
            positions[index] += int(live[index].sum())
    return tuple(
        _factor(wide, narrow, kept, count)
        for four, count in zip(moments, positions, strict=True)
        for wide, narrow in (four[:2], four[2:])
    )


def _factor(wide: _Moment, narrow: _Moment, kept: int, positions: int) -> AdapterFactor:
    (left, left_values), (right, right_values) = wide.top(kept), narrow.top(len(narrow.test))
    return AdapterFactor(left, right, left_values[:, None] * right_values / max(positions, 1))


def _probes(likelihood: Likelihood, logits: Tensor, rows: Tensor, seed: int) -> Tensor:
    """Directions v, (probes, rows, width), with Σ vvᵀ = Λ, the loss's Hessian in the logits, or that on average."""
    width = logits.shape[1]
    if width <= _PROBES:
        units = torch.eye(width, dtype=logits.dtype)[:, None]
    else:
        signs = [
            fixed_normal(f"probe/{seed}/{row}", (_PROBES, width), logits).sign() for row in rows.tolist()
        ]
        units = torch.stack(signs, 1) / math.sqrt(_PROBES)
    return hessian_root_product(likelihood, logits, units)


def covariances(
    inside: Interior, inputs: Inputs, width: int, factors: Sequence[AdapterFactor], priors: Sequence[float]
) -> Tensor:
    """J(H + τI)⁻¹Jᵀ for each prior precision τ: (priors, rows, width, width).

    Each logit's gradient G splits into P = wideᵀ G narrow and a rest R that only the prior holds back:

        Cov[c, d] = Σ_matrices ⟨R_c, R_d⟩/τ + Σ_ij P_cij P_dij / (τ + values_ij)
    """
    layers = adapter_layers(inside.module)
    like = layers[0].a
    placed = [(factor.wide.to(like), factor.narrow.to(like)) for factor in factors]
    taus = torch.tensor(priors, dtype=torch.float64)
    weights = (1 / (taus[:, None] + torch.cat([factor.values.flatten() for factor in factors]))).to(like)
    result = torch.empty(len(priors), len(inputs), width, width, dtype=like.dtype)
    size = max(1, _VALUES_AT_ONCE // (width * sum(layer.a.numel() + layer.b.numel() for layer in layers)))
    for start in range(0, len(inputs), size):
        for rows, batch in inside.batches(inputs.take(range(start, min(start + size, len(inputs))))):
            rest, inner = like.new_zeros(len(batch), width, width), []
            jacobians = AdapterGradients(inside, layers, batch).jacobians()
            for (wide, narrow), gradient in zip(placed, jacobians, strict=True):
                gradient = gradient.to(like)
                along = wide.T @ gradient
                outside = (gradient - wide @ along).flatten(2)
                rest += outside @ outside.mT
                inner.append((along @ narrow).flatten(2))
            projected = torch.cat(inner, 2)
            for index, prior in enumerate(priors):
                result[index, start + rows] = (rest / prior + projected * weights[index] @ projected.mT).cpu()
    return result


def evidence_prior(factors: Sequence[AdapterFactor], squared_norm: float) -> float:
    """The τ that maximises the evidence, log p(D | θ) − τ‖θ‖²/2 − ½ Σ ln(1 + h/τ), over H's eigenvalues h.

    Its slope is 0 where τ‖θ‖² = Σ h/(h + τ). One side rises and the other falls, so bisection finds it.
    """
    values = torch.cat([factor.values.flatten() for factor in factors])
    low, high = -20.0, 20.0
    for _ in range(50):
        middle = (low + high) / 2
        prior = math.exp(middle)
        rising = prior * squared_norm < (values / (values + prior)).sum()
        low, high = (middle, high) if rising else (low, middle)
    return math.exp((low + high) / 2)
