"""Two-sample tests of new rows' scores against a sample that was saved with the predictor."""

import torch
from torch import Tensor

LEVEL = 0.05
_REFERENCE_ROWS = 2_000


def reference_sample(values: Tensor, seed: int) -> Tensor:
    """A bounded random sample, sorted, so that it tells nothing of the rows' order."""
    rows = torch.randperm(len(values), generator=torch.Generator().manual_seed(seed))[:_REFERENCE_ROWS]
    return values[rows].double().sort().values


def two_sample_test(reference: Tensor, values: Tensor) -> tuple[float, float]:
    """The Kolmogorov-Smirnov distance and its p-value, which ties can only make conservative."""
    from scipy import stats  # Slow to import, and prediction does not need it.

    method = "exact" if len(reference) * len(values) <= 10_000 else "asymp"
    result = stats.ks_2samp(reference.numpy(), values.double().numpy(), method=method)
    return float(result.statistic), float(result.pvalue)
