"""R-hat and effective sample size (Gelman et al., Bayesian Data Analysis, 3rd edition, chapter 11).

A trace is (steps, chains, quantities). Each chain is split in two, so that a drift counts as disagreement.
"""

import torch
from torch import Tensor


def _halves(trace: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The split chains, their mean variance W, and the pooled variance (n − 1)/n · W + B/n."""
    n = len(trace) // 2
    halves = torch.cat([trace[:n], trace[-n:]], 1)
    within = halves.var(0).mean(0).clamp_min(1e-300)
    return halves, within, (n - 1) / n * within + halves.mean(0).var(0)


def split_r_hat(trace: Tensor) -> Tensor:
    _, within, pooled = _halves(trace)
    return (pooled / within).sqrt()


def effective_sample_size(trace: Tensor) -> Tensor:
    """Draws over 1 + 2Σρ, summing pairs of autocorrelations ρ while they stay positive (Geyer 1992)."""
    halves, within, pooled = _halves(trace)
    n, chains, _ = halves.shape
    power = torch.fft.rfft(halves - halves.mean(0), 2 * n, dim=0).abs().square()
    covariance = torch.fft.irfft(power, dim=0)[: n - n % 2].mean(1) / (n - 1)
    pairs = (1 - (within - covariance) / pooled).unflatten(0, (-1, 2)).sum(1)
    time = 2 * (pairs * (pairs > 0).cumprod(0)).sum(0) - 1
    return n * chains / time.clamp_min(1)
