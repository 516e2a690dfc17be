"""Forecast what more labels of each kind would gain, from the fitted kernels.

This is our two-source form of Sollich's (1999) learning curve. Take each eigenfunction of the kernels over the
rows, with prior variances a in f_cheap and b in the gap. Labels measure its weight in f_cheap with precision
t_cheap, and in f_gold with precision t_gold, which leaves f_gold the variance

    1 / (1 / (ρ² / (1/a + t_cheap) + b) + t_gold).

Summed over eigenfunctions, that is ε, the mean variance at a new row. n labels give the precision
t = n·mean p(1 − p) / (1 + πε/8), the Fisher information under the probit approximation, with each source's own ε.
"""

import math
from dataclasses import dataclass

import torch

from calibrant.methods.fusion.classifier import class_probabilities, expected_sigmoid
from calibrant.methods.fusion.kernel import FusionRows, squared_distances
from calibrant.methods.fusion.posterior import Posterior
from calibrant.methods.sharpness import antithetic_normal

_POOL, _ROUNDS, _DRAWS = 1000, 50, 32
_SHARES = 10


@dataclass(frozen=True)
class Mix:
    """Labels to buy on top of those in hand, and the rise in accuracy that they are forecast to bring."""

    gold: int
    cheap: int
    gain: float


class Forecast:
    def __init__(self, posterior: Posterior, rows: FusionRows, seed: int) -> None:
        generator, kernel = torch.Generator().manual_seed(seed), posterior.kernel
        x = rows.x[torch.randperm(len(rows), generator=generator)[:_POOL]]
        distances = squared_distances(x, x)
        self._cheap, self._gap = (
            torch.linalg.eigvalsh(part(distances) / len(x)).clamp_min(1e-14)
            for part in (kernel.cheap, kernel.gap)
        )
        self._rho, self._held = float(kernel.rho), (int(rows.gold.sum()), int((~rows.gold).sum()))
        self._mean, self._variance = posterior.latent(x)
        of_cheap = posterior.latent(x, gold=False)
        probs = expected_sigmoid(self._mean, self._variance), expected_sigmoid(*of_cheap)
        self._information = [(p * (1 - p)).mean().item() for p in probs]
        self._noise = antithetic_normal(_DRAWS, self._mean.shape, generator, self._mean)

    def variance(self, gold: int, cheap: int) -> float:
        """ε of f_gold after this many more labels."""
        counts, left = (self._held[0] + gold, self._held[1] + cheap), [0.0, 0.0]
        for _ in range(_ROUNDS):
            t_gold, t_cheap = (
                count * information / (1 + math.pi * variance / 8)
                for count, information, variance in zip(counts, self._information, left, strict=True)
            )
            of_gold = 1 / (1 / (self._rho**2 / (1 / self._cheap + t_cheap) + self._gap) + t_gold)
            of_cheap = 1 / (1 / self._cheap + t_cheap + self._rho**2 * t_gold / (1 + t_gold * self._gap))
            left = [of_gold.sum().item(), of_cheap.sum().item()]
        return left[0]

    def mixes(self, budget: float, gold_cost: float, cheap_cost: float) -> list[Mix]:
        """From nothing spent on gold to all of it, in tenths. What is left over buys cheap labels."""
        golds = sorted({int(budget * share / _SHARES / gold_cost + 1e-9) for share in range(_SHARES + 1)})
        counts = [(gold, max(int((budget - gold * gold_cost) / cheap_cost + 1e-9), 0)) for gold in golds]
        now, accuracy = self.variance(0, 0), self._accuracy(1.0)
        return [
            Mix(*count, max(self._accuracy(self.variance(*count) / now) - accuracy, 0)) for count in counts
        ]

    def _accuracy(self, remaining: float) -> float:
        """The expected top probability, once only this share of each row's variance remains.

        The variance that new labels remove is the variance of the step that they give the mean.
        """
        mean = self._mean + self._noise * (self._variance * max(1 - remaining, 0)).sqrt()
        probs = (mean * (1 + math.pi * self._variance * remaining / 8).rsqrt()).sigmoid()
        return class_probabilities(probs, 1.0).amax(-1).mean().item()
