"""Every metric of one split, for any number of methods."""

import math
from collections.abc import Collection
from dataclasses import fields, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from calibrant.core.errors import InputError
from calibrant.core.likelihood import PROBABILITY_FLOOR, likelihood_of
from calibrant.core.prediction import Prediction
from calibrant.core.task import Task
from calibrant.metrics import calibration, ranking
from calibrant.metrics.bootstrap import (
    SHARE,
    Array,
    Bootstrap,
    Estimate,
    Statistic,
    as_array,
    ratio,
    unseen_share,
)
from calibrant.metrics.outcomes import brier, confidence, correct, predicted
from calibrant.metrics.precision import accepted_at, recall_at_precision

ACCURACY_TARGETS = (80, 90, 95)
_FAR = 4


class Scores:
    """One method's metrics on one split."""

    def __init__(self, statistics: dict[str, Statistic]) -> None:
        self._statistics = statistics
        self.estimates = {key: statistic.estimate() for key, statistic in statistics.items()}

    def minus(self, other: "Scores") -> dict[str, Estimate]:
        """Paired differences in the metrics that both have. Both must come from the same `Scorer`."""
        theirs = other._statistics
        found = {key: ours.minus(theirs[key]) for key, ours in self._statistics.items() if key in theirs}
        if not any(
            np.nan_to_num(difference.draws).any() for difference in found.values()
        ):  # The predictions are the same.
            found = {key: Statistic(difference.draws) for key, difference in found.items()}
        return {key: difference.estimate() for key, difference in found.items()}


class Scorer:
    """Scores predictions of `targets`, all on the same resamples. A group's rows are drawn together.

    `extra` may ask for `auroc`, the mean of each present class's against the rest, and `recall_at_90_precision`.
    """

    def __init__(
        self,
        task: Task,
        targets: Tensor,
        *,
        groups: Tensor | None = None,
        seed: int = 0,
        resamples: int = 1000,
        extra: Collection[str] = (),
    ) -> None:
        if not len(targets):
            raise InputError("There are no labelled rows to score. Give a split with at least one.")
        self._task, self._extra = task, extra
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
        losses = as_array(self._likelihood.nll(prediction, self._targets))
        bootstrap = self._bootstrap.given(losses)
        if self._task.kind == "regression":
            return Scores(self._regression(bootstrap, prediction, losses))
        if_wrong = as_array(self._likelihood.nll(prediction, self._other_targets))
        statistics = {"nll": bootstrap.loss(losses, if_wrong, (0, -math.log(PROBABILITY_FLOOR)))}
        statistics |= self._decisions(bootstrap, prediction, thresholds)
        statistics |= self._probabilities(bootstrap, prediction, thresholds)
        if "auroc" in self._extra:
            statistics["auroc"] = ranking.mean_auroc(self._bootstrap, as_array(prediction.mean), self._truth)
        if "recall_at_90_precision" in self._extra:
            truth = torch.from_numpy(self._truth).double()
            statistics["recall_at_90_precision"] = recall_at_precision(
                self._bootstrap, prediction, truth, 0.9
            )
        if tuned is not None:
            found = self._decisions(bootstrap, prediction, tuned)
            statistics |= {f"{key}_tuned": statistic for key, statistic in found.items()}
        return Scores(statistics)

    def aurc_change(self, scores: Scores, baseline: Scores) -> Estimate:
        """Paired and relative: −0.1 is an AURC 10% below the baseline's. It has no interval if there are few errors."""
        area = scores._statistics["aurc"]
        change = ratio(area.draws, baseline._statistics["aurc"].draws) - 1
        return self._bootstrap.statistic(change if area.paired else change[:1], (-1, np.inf)).estimate()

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
        parts = {field.name: getattr(prediction, field.name) for field in fields(Prediction)}
        return Prediction(**{name: part.cpu().double() for name, part in parts.items() if part is not None})

    @cached_property
    def _other_targets(self) -> Tensor:
        """Each row with a wrong label: another class, or one of its labels reversed."""
        turn, width = torch.arange(len(self._targets)), self._task.width
        if self._task.kind == "multiclass":
            return (self._targets + 1 + turn % max(width - 1, 1)) % width
        return torch.where(turn[:, None] % width == torch.arange(width), 1 - self._targets, self._targets)

    def _decisions(
        self, bootstrap: Bootstrap, prediction: Prediction, thresholds: Tensor | None
    ) -> dict[str, Statistic]:
        """F1 = 2·hits / (predicted + true)."""
        task, totals = self._task, bootstrap.totals
        right = correct(task, prediction, self._targets, thresholds)
        accuracy = {"accuracy": bootstrap.share(bootstrap.mean(as_array(right)))}
        if task.judged:
            sure, ones = as_array(prediction.mean[:, 0]), np.ones(len(right))
            return accuracy | {
                f"coverage_at_{target}": accepted_at(bootstrap, sure, as_array(right), target / 100, ones)
                for target in ACCURACY_TARGETS
            }
        answers, size = predicted(task, prediction, thresholds).numpy(), len(task.labels)
        if task.kind == "multilabel":
            truth = self._truth.astype(np.int8)
            label = np.broadcast_to(np.arange(size), truth.shape)
            hits, mentions = totals(answers & truth, label, size), totals(answers + truth, label, size)
        else:
            label, ones = self._targets.round().long().numpy(), np.ones(len(answers))
            hits = totals(as_array(right), label, size)
            mentions = totals(ones, label, size) + totals(ones, answers, size)
        return accuracy | {
            "micro_f1": bootstrap.share(ratio(2 * hits.sum(1), mentions.sum(1)), mentions[0].sum() / 2),
            "macro_f1": _macro_f1(bootstrap, hits, mentions),
        }

    @cached_property
    def _truth(self) -> Array:
        """Whether each row has each column's label: (rows, width)."""
        targets = self._targets.numpy()
        return targets[:, None] == np.arange(self._task.width) if targets.ndim == 1 else targets > 0.5

    def _probabilities(
        self, bootstrap: Bootstrap, prediction: Prediction, thresholds: Tensor | None
    ) -> dict[str, Statistic]:
        task, probs = self._task, as_array(prediction.mean)
        stated, happened = calibration.claims(task, prediction, self._targets)
        sureness = as_array(confidence(task, prediction, thresholds))
        errors = as_array(~correct(task, prediction, self._targets, thresholds))
        squared, if_wrong = (
            as_array(brier(task, prediction, y)) for y in (self._targets, self._other_targets)
        )
        score = bootstrap.loss(squared, if_wrong, (0, 2 if task.kind == "multiclass" else 1))
        return {
            "brier": replace(score, paired=bootstrap.has_many(errors)),
            "ece": calibration.pooled_ece(bootstrap, stated, happened, calibration.equal_width(stated)),
            "ece_equal_mass": calibration.pooled_ece(
                bootstrap, stated, happened, calibration.equal_mass(stated)
            ),
            "ece_per_class": calibration.per_class_ece(bootstrap, probs, self._truth),
            "error_auroc": ranking.resampled(bootstrap, sureness, errors, ranking.error_auroc),
            "aurc": ranking.resampled(bootstrap, sureness, errors, ranking.risk_area),
        }

    def _regression(
        self, bootstrap: Bootstrap, prediction: Prediction, losses: Array
    ) -> dict[str, Statistic]:
        """A sample may lack a row that is four typical errors away, or a group whose errors are twice the usual."""
        assert prediction.variance is not None
        residual, scale = self._targets - prediction.mean, prediction.variance.sqrt()
        far = _FAR * residual.square().mean(0).sqrt().expand_as(residual)
        squared, sureness = as_array(residual.square().mean(1)), -as_array(prediction.variance.sum(1))
        error = bootstrap.loss(squared, as_array(far.square().mean(1)))
        roots, (down, up) = np.sqrt(error.draws), error.unseen
        up = max(up, 3 * self._bootstrap.unseen * error.draws[0])
        unseen = roots[0] - np.sqrt(max(error.draws[0] - down, 0)), np.sqrt(error.draws[0] + up) - roots[0]
        if_far = as_array(self._likelihood.nll(prediction, prediction.mean + far))
        return {
            "nll": bootstrap.loss(losses, if_far, (-np.inf, np.inf)),
            "rmse": replace(error, draws=roots, unseen=unseen),
            "crps": bootstrap.loss(_crps(residual, scale), _crps(far, scale)),
            **{
                f"coverage_{percent}": bootstrap.share(
                    bootstrap.mean(calibration.covered(prediction, self._targets, percent / 100))
                )
                for percent in (50, 90, 95)
            },
            "aurc": ranking.resampled(bootstrap, sureness, squared, ranking.risk_area),
        }


def _crps(residual: Tensor, scale: Tensor) -> Array:
    """CRPS = σ(z(2Φ(z) − 1) + 2φ(z) − 1/√π) for z = (y − μ)/σ, averaged over each row's targets."""
    z = residual / scale
    density = torch.exp(-z.square() / 2) / math.sqrt(2 * math.pi)
    return as_array(
        (scale * (z * torch.erf(z / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi))).mean(1)
    )


def _macro_f1(bootstrap: Bootstrap, hits: Array, mentions: Array) -> Statistic:
    """The mean F1 of the labels that are true or predicted in some row.

    A rare label's F1 could be far from what its few rows show. And labels that occur once suggest as many more
    that do not occur at all, whose F1 could be anything.
    """
    each, present = ratio(2 * hits, mentions), mentions[0] > 0
    draws = ratio(np.nansum(each, 1), (mentions > 0).sum(1))
    if not present.any():
        return Statistic(draws)
    rows = bootstrap.worth * (mentions - hits)[0, present]
    missing = min((~present).sum(), 1 + (rows < 1.5).sum())
    moves = np.stack([each[0, present], 1 - each[0, present]]) * unseen_share(rows)
    down, up = (np.linalg.norm(moves, axis=1) + missing * np.array([draws[0], 1 - draws[0]])) / (
        len(rows) + missing
    )
    return Statistic(draws, bootstrap.stretch, SHARE, (down, up))
