"""Stochastic-gradient Langevin dynamics (Welling and Teh 2011)."""

from dataclasses import dataclass

from calibrant.methods.posterior.langevin import Langevin


@dataclass(frozen=True, kw_only=True)
class SGLD(Langevin):
    """Langevin steps with no momentum: W ← W − η∇Ũ + √(2η) ε."""

    def damping(self, step_size: float) -> float:
        return 1.0
