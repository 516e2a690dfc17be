"""Every metric of one split, for any number of methods."""

import math
from dataclasses import fields
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from calibrant.core.errors import InputError
from calibrant.core.likelihood import likelihood_of
from calibrant.core.prediction import Prediction
from calibrant.core.task import Task
from calibrant.metrics import calibration, ranking
from calibrant.metrics.bootstrap import Array, Bootstrap, Estimate, Statistic, as_array, ratio
from calibrant.metrics.outcomes import brier, confidence, correct, predicted


class Scores:
    """One method's metrics on one split."""

    def __init__(self, statistics: dict[str, Statistic]) -> None:
        self._statistics = statistics
        self.estimates = {key: statistic.estimate() for key, statistic in statistics.items()}

    def minus(self, other: "Scores") -> dict[str, Estimate]:
        """Paired differences in the metrics that both have. Both must come from the same `Scorer`."""
        return {
            key: Statistic(statistic.draws - other._statistics[key].draws).estimate()
            for key, statistic in self._statistics.items()
            if key in other._statistics
        }


class Scorer:
    """Scores predictions of `targets`, all on the same resamples. A group's rows are drawn together."""

    def __init__(
        self,
        task: Task,
        targets: Tensor,
        *,
        groups: Tensor | None = None,
        seed: int = 0,
        resamples: int = 1000,
    ) -> None:
        if not len(targets):
            raise InputError("There are no labelled rows to score. Give a split with at least one.")
        self._task = task
        self._likelihood = likelihood_of(task)
        self._targets = targets.cpu().long() if task.kind == "multiclass" else targets.cpu().double()
        members = np.arange(len(targets)) if groups is None else groups.cpu().numpy()
        self._bootstrap = Bootstrap(members, seed, resamples)

    @cached_property
    def base_rate_nll(self) -> float:
        """The NLL of always guessing this split's label frequencies, or its mean and variance."""
        targets = self._targets
        if self._task.kind == "multiclass":
            mean = torch.bincount(targets, minlength=self._task.width).double() / len(targets)
        else:
            mean = targets.mean(0)
        logits = self._likelihood.unlink(mean)[None]
        likelihood = self._likelihood.fitted(logits, targets)
        guess = likelihood.point(logits)
        constant = Prediction(guess.mean.expand(len(targets), -1), guess.total, variance=guess.variance)
        return likelihood.nll(constant, targets).mean().item()

    def score(
        self, prediction: Prediction, thresholds: Tensor | None = None, tuned: Tensor | None = None
    ) -> Scores:
        """`thresholds` decide the predicted labels. `tuned` thresholds only add the `_tuned` keys."""
        prediction = self._checked(prediction)
        statistics = {"nll": self._mean(self._likelihood.nll(prediction, self._targets))}
        if self._task.kind == "regression":
            return Scores(statistics | self._regression(prediction))
        statistics |= self._decisions(prediction, thresholds) | self._probabilities(prediction, thresholds)
        if tuned is not None:
            statistics |= {f"{key}_tuned": found for key, found in self._decisions(prediction, tuned).items()}
        return Scores(statistics)

    def binned_ece(self, prediction: Prediction, bins: int) -> Estimate:
        """`ece` with another number of equal-width bins, to match a published figure."""
        stated, happened = calibration.claims(self._task, self._checked(prediction), self._targets)
        binned = calibration.equal_width(stated, bins)
        return calibration.pooled_ece(self._bootstrap, stated, happened, binned, bins).estimate()

    def _checked(self, prediction: Prediction) -> Prediction:
        """The prediction in float64, if it is one that can be scored."""
        expected, actual = (len(self._targets), self._task.width), tuple(prediction.mean.shape)
        if actual != expected:
            raise ValueError(f"Expected predictions of shape {expected}, but got {actual}.")
        if not prediction.mean.isfinite().all():
            raise ValueError("The predictions hold values that are not finite.")
        parts = {field.name: getattr(prediction, field.name) for field in fields(prediction)}
        return Prediction(**{name: part.cpu().double() for name, part in parts.items() if part is not None})

    def _mean(self, values: Tensor | Array) -> Statistic:
        return Statistic(self._bootstrap.mean(as_array(values)))

    def _decisions(self, prediction: Prediction, thresholds: Tensor | None) -> dict[str, Statistic]:
        """F1 = 2·hits / (predicted + true). The macro mean skips labels that are neither in any row."""
        task, totals = self._task, self._bootstrap.totals
        right = correct(task, prediction, self._targets, thresholds)
        answers, size = predicted(task, prediction, thresholds).numpy(), len(task.labels)
        if task.kind == "multilabel":
            truth = self._truth.astype(np.int8)
            label = np.broadcast_to(np.arange(size), truth.shape)
            hits, mentions = totals(answers & truth, label, size), totals(answers + truth, label, size)
        else:
            label, ones = self._targets.round().long().numpy(), np.ones(len(answers))
            hits = totals(as_array(right), label, size)
            mentions = totals(ones, label, size) + totals(ones, answers, size)
        return {
            "accuracy": self._mean(right),
            "micro_f1": Statistic(ratio(2 * hits.sum(1), mentions.sum(1))),
            "macro_f1": Statistic(ratio(np.nansum(ratio(2 * hits, mentions), 1), (mentions > 0).sum(1))),
        }

    @cached_property
    def _truth(self) -> Array:
        """Whether each row has each column's label: (rows, width)."""
        targets = self._targets.numpy()
        return targets[:, None] == np.arange(self._task.width) if targets.ndim == 1 else targets > 0.5

    def _probabilities(self, prediction: Prediction, thresholds: Tensor | None) -> dict[str, Statistic]:
        task, bootstrap, probs = self._task, self._bootstrap, as_array(prediction.mean)
        stated, happened = calibration.claims(task, prediction, self._targets)
        sureness = as_array(confidence(task, prediction, thresholds))
        errors = as_array(~correct(task, prediction, self._targets, thresholds))
        return {
            "brier": self._mean(brier(task, prediction, self._targets)),
            "ece": calibration.pooled_ece(bootstrap, stated, happened, calibration.equal_width(stated)),
            "ece_equal_mass": calibration.pooled_ece(
                bootstrap, stated, happened, calibration.equal_mass(stated)
            ),
            "ece_per_class": calibration.per_class_ece(bootstrap, probs, self._truth),
            "error_auroc": ranking.resampled(bootstrap, sureness, errors, ranking.error_auroc),
            "aurc": ranking.resampled(bootstrap, sureness, errors, ranking.risk_area),
        }

    def _regression(self, prediction: Prediction) -> dict[str, Statistic]:
        """CRPS = σ(z(2Φ(z) − 1) + 2φ(z) − 1/√π) for z = (y − μ)/σ."""
        assert prediction.variance is not None
        residual, scale = self._targets - prediction.mean, prediction.variance.sqrt()
        z = residual / scale
        density = torch.exp(-z.square() / 2) / math.sqrt(2 * math.pi)
        crps = scale * (z * torch.erf(z / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi))
        squared, sureness = as_array(residual.square().mean(1)), -as_array(prediction.variance.sum(1))
        return {
            "rmse": Statistic(np.sqrt(self._bootstrap.mean(squared))),
            "crps": self._mean(crps.mean(1)),
            **{
                f"coverage_{percent}": self._mean(
                    calibration.covered(prediction, self._targets, percent / 100)
                )
                for percent in (50, 90, 95)
            },
            "aurc": ranking.resampled(self._bootstrap, sureness, squared, ranking.risk_area),
        }
