"""Two-sample tests of new rows' scores against a sample that was saved with the predictor."""

import torch
from torch import Tensor

from calibrant.core.task import Task
from calibrant.decisions.ood.scores import MaxSoftmax

LEVEL = 0.05
_REFERENCE_ROWS = 2_000


def watched(task: Task, logits: Tensor) -> dict[str, Tensor]:
    """What is tested beside the detector's score: the model's own confidence, or its output for regression.

    A fitted method's confidence would not do. On val it comes from other fits, one for each fold, and their
    small differences would look like drift.
    """
    if task.kind == "regression":
        return {"prediction": logits.double().mean(1)}
    doubt = MaxSoftmax(coupled=task.kind == "multiclass").score(logits, logits.argmax(1))
    return {"confidence": -doubt.double()}


def reference_sample(values: Tensor, seed: int) -> Tensor:
    """A bounded random sample, sorted, so that it tells nothing of the rows' order."""
    rows = torch.randperm(len(values), generator=torch.Generator().manual_seed(seed))[:_REFERENCE_ROWS]
    return values[rows].double().sort().values


def two_sample_test(reference: Tensor, values: Tensor, *, only_larger: bool) -> tuple[float, float]:
    """The Kolmogorov-Smirnov distance and its p-value, which ties can only make conservative."""
    from scipy import stats  # Slow to import, and prediction does not need it.

    method = "exact" if len(reference) * len(values) <= 10_000 else "asymp"
    result = stats.ks_2samp(
        reference.numpy(), values.double().numpy(), "greater" if only_larger else "two-sided", method=method
    )
    return float(result.statistic), float(result.pvalue)
