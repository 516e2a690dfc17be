"""Platt scaling (Platt 1999)."""

from dataclasses import dataclass

from calibrant.methods.scaling.per_label import PerLabel


@dataclass(frozen=True, kw_only=True)
class Platt(PerLabel):
    """σ(as + b) of the log-odds s, fitted to targets (n₊ + 1)/(n₊ + 2) and 1/(n₋ + 2)."""

    basis = "linear"
    identity = (1.0, 0.0)
    always_soften = True
