"""Batch calibration (Zhou et al. 2024), with the batch fixed at fit time."""

from dataclasses import dataclass

import torch

from calibrant.core.likelihood import ABSENT
from calibrant.core.method import Fit, Method, Problem, Tuner
from calibrant.methods.scaling.affine import Affine, log_scores
from calibrant.methods.scaling.temperature import Tempered


@dataclass(frozen=True, kw_only=True)
class BatchCalibration(Method):
    """Take each label's mean score off. It reads no label, and takes the classes for equally common.

    The mean is over the unlabelled rows if there are any, and otherwise over val's inputs.
    """

    def prepare(self, problem: Problem) -> Tuner:
        base = Tempered(problem.likelihood, 1.0, 0.0)
        pool = None if problem.unlabelled_logits is None else problem.unlabelled_logits()

        def tune(folds: tuple[int, ...]) -> Fit:
            logits = problem.val.logits[problem.rows_of(folds)] if pool is None else pool
            present = logits != ABSENT
            scores = log_scores(base, logits).where(present, 0)
            if base.likelihood.coupled:  # Rows may differ in how many options they have.
                scores = (scores - scores.sum(1, keepdim=True) / present.sum(1, keepdim=True)) * present
            bias = scores.sum(0) / present.sum(0).clamp_min(1)
            shift = torch.stack([torch.zeros_like(bias), -bias], 1)
            return Fit(Affine(base, shift, diagonal=True), {"rows": len(logits)})

        return tune
