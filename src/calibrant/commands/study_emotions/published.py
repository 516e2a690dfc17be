"""The emotion study as it was published: its table, and its methods with its own settings.

J. Dani, "Bayesian Techniques for Post-hoc Model Calibration" (Purdue), and its code, jeegn/gpt2-bayesian-inference.
"""

from dataclasses import replace

import torch

from calibrant.core.method import FittedMethod, Problem
from calibrant.core.results import Results
from calibrant.methods.posterior.laplace import Laplace
from calibrant.methods.posterior.predictors import HeadDraws
from calibrant.methods.sharpness import Sharpened

ECE_BINS, DROPOUT_PASSES = 25, 30

# Accuracy, NLL, Brier, ECE and seconds on GoEmotions test, then NLL and ECE on EmoInt.
_TABLE = {
    "map": (0.5043, 0.0921, 0.0239, 0.0138, 3.9, 1.035, 0.195),
    "temperature": (0.4629, 0.0889, 0.0239, 0.0083, 7.3, 0.911, 0.180),
    "laplace": (0.4968, 0.1277, 0.0279, 0.0226, 18.9, 1.050, 0.210),
    "mc-dropout-full": (0.5001, 0.0925, 0.0241, 0.0140, 186.9, 1.076, 0.202),
    "sghmc": (0.4601, 0.0912, 0.0240, 0.0114, 186.3, 0.992, 0.190),
}


def table() -> Results:
    """In the shape of `methods` in the results. The study gives no intervals."""

    def values(**metrics: float) -> Results:
        return {key: {"value": value, "low": None, "high": None} for key, value in metrics.items()}

    return {
        name: {
            "metrics": {
                "test": values(accuracy_tuned=accuracy, nll=nll, brier=brier, ece_25=ece),
                "emoint": values(nll=shifted_nll, ece_25=shifted_ece),
            },
            "predict_seconds": seconds,
            "relative_time": seconds / _TABLE["map"][4],
        }
        for name, (accuracy, nll, brier, ece, seconds, shifted_nll, shifted_ece) in _TABLE.items()
    }


def laplace(problem: Problem) -> FittedMethod:
    """Kronecker factors, 100 draws and no scale on the logits, but with the multi-label likelihood."""
    predictor = Laplace(curvature="kronecker", predictive="sampled", draws=100).fit(problem)
    assert isinstance(predictor, Sharpened)
    return replace(predictor, sharpness=1.0)


def sghmc(problem: Problem) -> FittedMethod:
    """V ← 0.99 V − 10⁻⁴ (∇L + 10⁻⁴ ε), then W ← W + V, where L is the mean loss of 64 rows and there is no prior.

    The study averages the logits of steps 51 to 100, which equals one head with their mean weights.
    """
    assert problem.train is not None and problem.head is not None
    generator, weights = problem.generator(), problem.head.clone()
    velocity, samples = torch.zeros_like(weights), []
    for _ in range(100):
        batch = problem.train.take(torch.randperm(len(problem.train), generator=generator)[:64])
        design = batch.design()
        gradient = problem.likelihood.gradient(design @ weights.T, batch.y).T @ design / batch.y.numel()
        noise = torch.randn(weights.shape, generator=generator)
        velocity = 0.99 * velocity - 1e-4 * (gradient + 1e-4 * noise)
        samples.append(weights := weights + velocity)
    return HeadDraws(problem.likelihood, 1.0, torch.stack(samples[50:]).mean(0, keepdim=True))
