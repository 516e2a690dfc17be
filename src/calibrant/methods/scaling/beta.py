"""Beta calibration (Kull, Silva Filho and Flach 2017)."""

from dataclasses import dataclass

from calibrant.methods.scaling.per_label import PerLabel


@dataclass(frozen=True, kw_only=True)
class Beta(PerLabel):
    """σ(a log p − b log(1 − p) + c). A negative a, or else a negative b, is fixed at 0 and the rest refitted."""

    basis = "beta"
    identity = (1.0, 1.0, 0.0)
    non_negative = (0, 1)
