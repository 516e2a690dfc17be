"""Quadratic scaling, probmetrics' default for binary tasks."""

from dataclasses import dataclass

from calibrant.methods.scaling.per_label import PerLabel


@dataclass(frozen=True, kw_only=True)
class Quadratic(PerLabel):
    """σ(as + cs² + b) of the log-odds s. The map need not be monotone."""

    basis = "quadratic"
    identity = (1.0, 0.0, 0.0)
