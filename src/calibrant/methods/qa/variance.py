"""A mean-variance head, fitted after the fact on a frozen model.

    z = μ + σ(h) ε,  ε ~ N(0, I),  log σ(h) = w·h + b,  q = E softmax(z)[choice]

μ is a step's logits and h its last hidden state. Probabilities are averaged inside the logarithm: the mean of
the draws' losses would be least at σ = 0. This is our reading of Yang et al. (2023, arXiv:2311.15451). It has
one σ a step, and it learns from whether the answer was right, so it needs no gold positions or gold tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from calibrant.core.optimise import minimise
from calibrant.core.records import Record
from calibrant.core.ridge import softened, standardiser
from calibrant.methods.qa.spread import mean_odds
from calibrant.methods.qa.steps import StepsByAnswer
from calibrant.methods.sharpness import antithetic_normal
from calibrant.models.qa.evidence import CANDIDATES, Answer

_DRAWS = 32
_START = math.log(0.5)
_PRIOR_SPREAD = 0.5  # of log σ from one step to another
_LOG_SIGMA_RANGE = (-6.0, 4.0)


def noisy_log_prob(log_probs: Tensor, sigma: Tensor, noise: Tensor) -> Tensor:
    """log q for (..., choices) logits with the choice first, (...) σ and (draws, choices) noise."""
    drawn = log_probs[..., None, :] + sigma[..., None, None] * noise
    return drawn.log_softmax(-1)[..., 0].logsumexp(-1) - math.log(len(noise))


@dataclass(frozen=True)
class VarianceHead(Record, tag="qa-variance-head"):
    weights: Tensor
    bias: float
    noise: Tensor

    def sigma(self, states: Tensor) -> Tensor:
        return (states.double() @ self.weights + self.bias).clamp(*_LOG_SIGMA_RANGE).exp()

    def odds(self, log_probs: Tensor, sigma: Tensor, by_answer: StepsByAnswer) -> Tensor:
        """Each answer's log odds under the noise, from (passes, steps, choices) and (passes, steps)."""
        chosen = [noisy_log_prob(*each, self.noise) for each in zip(log_probs, sigma, strict=True)]
        return mean_odds(torch.stack(chosen), by_answer)


def fit_variance_head(answers: Sequence[Answer], right: Tensor, seed: int) -> VarianceHead:
    """Minimise the Bernoulli loss of sigmoid(a · log odds + c), with Gaussian priors on every parameter.

    a and c absorb the gap between a step's probability and that of being judged right. They are then dropped.
    """
    by_answer, targets = StepsByAnswer.of(answers), softened(right).float()
    log_probs = torch.cat([answer.plain.log_probs[0] for answer in answers]).float()
    states = torch.cat([answer.plain.states[0] for answer in answers]).float()
    centre, scale = standardiser(states)
    scale = scale * math.sqrt(states.shape[1]) / _PRIOR_SPREAD
    states = (states - centre) / scale
    noise = antithetic_normal(_DRAWS, (CANDIDATES + 1,), torch.Generator().manual_seed(seed), states)
    stiffness = torch.cat([torch.ones(states.shape[1]), torch.full((3,), 1 + len(answers) / 20)])

    @torch.enable_grad()
    def objective(point: Tensor) -> tuple[float, Tensor]:
        point = point.detach().requires_grad_()
        weights, (bias, slope, shift) = point[:-3], point[-3:]
        sigma = (states @ weights + bias + _START).clamp(*_LOG_SIGMA_RANGE).exp()
        odds = mean_odds(noisy_log_prob(log_probs, sigma, noise)[None].double(), by_answer).float()
        loss = F.binary_cross_entropy_with_logits(slope.exp() * odds + shift, targets, reduction="sum")
        loss = loss + point.square().sum() / 2
        return loss.item(), torch.autograd.grad(loss, point)[0]

    start = torch.zeros_like(stiffness)
    point = minimise(
        objective, start, precondition=lambda g: g / stiffness, tolerance=1e-2, max_steps=60
    ).point
    weights = (point[:-3] / scale).double()
    return VarianceHead(weights, float(point[-3] + _START - weights @ centre.double()), noise.double())
