"""The few operations that the regressions need, on dense and sparse features alike."""

from typing import Any

import numpy as np
from scipy import sparse

Matrix = Any
"""A float64 array or `sparse.csc_array`, (rows, features)."""


def dense(matrix: Matrix) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def scale_rows(x: Matrix, factors: np.ndarray) -> Matrix:
    return sparse.diags_array(factors) @ x if sparse.issparse(x) else x * factors[:, None]


def side_by_side(*parts: Matrix) -> Matrix:
    if any(sparse.issparse(part) for part in parts):
        return sparse.hstack([sparse.csc_array(part) for part in parts], format="csc")
    return np.hstack(parts)


def moments(x: Matrix, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean x̄, and Σ w (x − x̄)(x − x̄)ᵀ."""
    mean = x.T @ weights / weights.sum()
    return mean, dense(x.T @ scale_rows(x, weights)) - weights.sum() * np.outer(mean, mean)


def standardised(x: Matrix) -> tuple[Matrix, np.ndarray, np.ndarray]:
    """(x − centre) / scale, with unit variance. Sparse columns are not centred, and constant ones become 0."""
    mean = np.asarray(x.mean(axis=0))
    constant = dense(x.max(axis=0)).ravel() == dense(x.min(axis=0)).ravel()
    variance = np.asarray((x * x).mean(axis=0)) - mean**2 if sparse.issparse(x) else x.var(axis=0)
    scale = np.sqrt(np.where(constant, np.inf, variance))
    if sparse.issparse(x):
        return sparse.csc_array(x @ sparse.diags_array(1 / scale)), np.zeros_like(mean), scale
    return np.asfortranarray((x - mean) / scale), mean, scale
