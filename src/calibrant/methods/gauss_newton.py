"""What the Laplace fits below the head share. Their curvature H = Σ JᵀΛJ comes from backward passes, not labels."""

from torch import Tensor

from calibrant.core.likelihood import Likelihood
from calibrant.core.method import Problem

_VALUES_AT_ONCE = 2**20


def label_free_likelihood(problem: Problem) -> Likelihood:
    """With no train split no label may be read, so a regressor's noise is taken from its outputs' own spread."""
    if problem.train is not None:
        return problem.likelihood
    outputs = problem.val.logits
    return problem.likelihood.fitted(outputs.mean(0).expand_as(outputs), outputs)


def hessian_root_product(likelihood: Likelihood, logits: Tensor, vectors: Tensor) -> Tensor:
    """Lε for each row, where LLᵀ = Λ, the loss's Hessian in the logits. `vectors` holds ε, (..., rows, width).

    For a softmax L = diag(√p) − p√pᵀ. If Σ εεᵀ = I, exactly or on average, then so is Σ (Lε)(Lε)ᵀ = Λ.
    """
    if not likelihood.coupled:
        return likelihood.hessian_diagonal(logits).sqrt() * vectors
    probs = likelihood.link(logits)
    weighted = probs.sqrt() * vectors
    return weighted - probs * weighted.sum(-1, keepdim=True)


def add_squared_gradients(total: Tensor, gradient: Tensor, design: Tensor) -> None:
    """Add Σ over rows of (Σₜ gₜφₜᵀ)², from a layer's output gradients and inputs, both (rows, tokens, size)."""
    if (read := gradient.any(-1)).sum(1).max() <= 1:
        total.addmm_(gradient[read].square().T, design[read].square())
        return
    rows = max(1, _VALUES_AT_ONCE // total.numel())
    for g, x in zip(gradient.split(rows), design.split(rows), strict=True):
        each = g.mT @ x
        if rows == 1:
            total.addcmul_(each[0], each[0])
        else:
            total += each.square_().sum(0)
