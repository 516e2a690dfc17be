"""Stochastic-gradient Hamiltonian Monte Carlo (Chen, Fox and Guestrin 2014)."""

from dataclasses import dataclass

from calibrant.core.errors import InputError
from calibrant.core.settings import check_number, checked
from calibrant.methods.posterior.langevin import Langevin


@dataclass(frozen=True, kw_only=True)
class SGHMC(Langevin):
    """Langevin steps with momentum, of which a share `friction` is lost at each step.

    Left out, the friction is √η: near critical damping for a whitened posterior.
    """

    friction: float | None = checked(None, check_number)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.friction is not None and self.friction > 1:
            raise InputError(f"friction is {self.friction}. Give a share of the momentum, at most 1.")

    def damping(self, step_size: float) -> float:
        return self.friction or min(0.7, step_size**0.5)
