"""How much several passes disagree about one answer. The passes are dropout masks or ensemble members."""

import math

import torch
from torch import Tensor

from calibrant.methods.qa.steps import StepsByAnswer
from calibrant.models.qa.evidence import log_odds


def mutual_information(log_probs: Tensor) -> Tensor:
    """H(p̄) − mean H(p) for each step, from (passes, steps, choices) log probabilities."""
    probs = log_probs.exp()
    return (torch.special.entr(probs.mean(0)) - torch.special.entr(probs).mean(0)).sum(-1).clamp_min(0)


def logit_variance(log_probs: Tensor) -> Tensor:
    """The variance over passes of the choice's logit against all others, which no shared offset changes."""
    return (log_probs[..., 0] - log_probs[..., 1:].logsumexp(-1)).var(0, correction=0)


def mean_odds(chosen: Tensor, by_answer: StepsByAnswer) -> Tensor:
    """From (passes, steps) log probabilities: average p over passes, then log p over steps, as log odds."""
    return log_odds(by_answer.mean(chosen.logsumexp(0) - math.log(len(chosen))))


def spread_signals(log_probs: Tensor, by_answer: StepsByAnswer) -> dict[str, Tensor]:
    return {
        "probability": mean_odds(log_probs[..., 0], by_answer),
        **by_answer.doubts("information", mutual_information(log_probs)),
        **by_answer.doubts("variance", log_probs[..., 0].exp().var(0, correction=0)),
    }
