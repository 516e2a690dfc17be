"""Upper bounds on a Gibbs classifier's true error.

Each takes the empirical Gibbs `error` on `n` independent rows that the prior never saw and the posterior's
`divergence` KL(ρ‖π), and fails with probability at most `delta`, for all posteriors at once.
"""

import math

from scipy import stats
from scipy.special import rel_entr

_BOUND_TEMPERATURES = tuple(2.0 ** (step / 2) for step in range(-12, 8))
"""The λ of Catoni's and Alquier's bounds is chosen from these, and δ is split between them."""


def kl_inverse(q: float, budget: float) -> float:
    """The largest p in [q, 1] with kl(q‖p) ≤ budget. Bisection returns its upper end."""
    low, high = q, 1.0
    for _ in range(60):
        p = (low + high) / 2
        low, high = (p, high) if rel_entr(q, p) + rel_entr(1 - q, 1 - p) <= budget else (low, p)
    return high


def monte_carlo_error(mean_error: float, draws: int, delta: float) -> float:
    """An upper bound on the empirical Gibbs error, from its mean over independent weight draws."""
    return kl_inverse(mean_error, math.log(2 / delta) / draws)


def kl_bound(error: float, divergence: float, n: int, delta: float) -> float:
    """PAC-Bayes-kl, in Maurer's form, which needs n ≥ 8."""
    return kl_inverse(error, (divergence + math.log(2 * math.sqrt(n) / delta)) / n)


def catoni_bound(error: float, divergence: float, n: int, delta: float, temperature: float) -> float:
    """(1 − exp(−λr − K/n)) / (1 − exp(−λ)), with K = KL + ln(1/δ) and λ fixed beforehand."""
    return math.expm1(-temperature * error - (divergence - math.log(delta)) / n) / math.expm1(-temperature)


def alquier_bound(error: float, divergence: float, n: int, delta: float, temperature: float) -> float:
    """r + K/(λn) + λ/8, which uses Hoeffding's lemma for a loss in [0, 1]."""
    return error + (divergence - math.log(delta)) / (temperature * n) + temperature / 8


def all_bounds(error: float, divergence: float, n: int, delta: float) -> dict[str, float]:
    """Each holds at `delta` by itself. Taking the least of the three would need a third of it each."""
    share = delta / len(_BOUND_TEMPERATURES)
    return {"kl": kl_bound(error, divergence, n, delta)} | {
        name: min(1.0, *(bound(error, divergence, n, share, value) for value in _BOUND_TEMPERATURES))
        for name, bound in (("catoni", catoni_bound), ("alquier", alquier_bound))
    }


def holdout_bound(errors: int, n: int, delta: float) -> float:
    """The exact binomial bound on a fixed classifier's error."""
    return 1.0 if errors == n else float(stats.beta.ppf(1 - delta, errors + 1, n - errors))
