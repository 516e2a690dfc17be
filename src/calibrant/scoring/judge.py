"""Score methods on one labelled split, beside the model as it is."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from calibrant import metrics
from calibrant.core.encoded import Encoded
from calibrant.core.prediction import Prediction
from calibrant.core.results import Results
from calibrant.core.task import Task
from calibrant.data import LabelMap
from calibrant.sources.frames import label_names

_MISTAKES = 15


class Judge:
    """With `coarse`, the split's labels are groups of the model's, and predictions are pooled to match.

    `baseline` is the prediction of the model as it is, if it has one. `extra` is that of `metrics.Scorer`.
    """

    def __init__(
        self,
        name: str,
        task: Task,
        rows: Encoded,
        baseline: Prediction | None,
        coarse: LabelMap | None,
        seed: int,
        extra: Collection[str] = (),
    ) -> None:
        self.name, self.rows, self.coarse = name, rows, coarse
        self.task = task if coarse is None else coarse.task
        self.scorer = metrics.Scorer(self.task, rows.y, groups=rows.groups, seed=seed, extra=extra)
        self.baseline = None if baseline is None else self.pooled(baseline)
        self._baseline_scores = None if self.baseline is None else self.scorer.score(self.baseline)

    def pooled(self, prediction: Prediction) -> Prediction:
        if self.coarse is None:
            return prediction
        return replace(prediction, mean=torch.from_numpy(self.coarse.pool(prediction.mean.numpy())))

    def record(
        self,
        entry: Results,
        prediction: Prediction,
        thresholds: Tensor | None = None,
        tuned: Tensor | None = None,
    ) -> metrics.Scores:
        """Add this split to a method's entry. `thresholds` are its predictor's; `tuned` gives the `_tuned` keys."""
        prediction = self.pooled(prediction)
        thresholds, tuned = (thresholds, tuned) if self.coarse is None else (None, None)
        scores = self.scorer.score(prediction, thresholds, tuned)
        entry.setdefault("metrics", {})[self.name] = scores.estimates
        if self.baseline is None or self._baseline_scores is None:
            return scores
        entry.setdefault("versus_map", {})[self.name] = scores.minus(self._baseline_scores)
        if self.task.judged:
            scores.estimates["aurc_change"] = self.scorer.aurc_change(scores, self._baseline_scores)
        if self.task.kind != "regression":
            differs = metrics.predicted(self.task, prediction, thresholds) != metrics.predicted(
                self.task, self.baseline
            )
            entry.setdefault("changed", {})[self.name] = int(differs.reshape(len(differs), -1).any(1).sum())
        return scores

    def describe(self) -> Results:
        coarse = {} if self.coarse is None else {"labels": self.task.labels}
        return {"base_rate_nll": self.scorer.base_rate_nll} | coarse

    def reliability(self, prediction: Prediction) -> Any:
        return metrics.reliability(self.task, self.pooled(prediction), self.rows.y, self.rows.groups)

    def risk_coverage(self, prediction: Prediction, thresholds: Tensor | None) -> Any:
        prediction, thresholds = self.pooled(prediction), None if self.coarse else thresholds
        if prediction.variance is not None:
            return metrics.risk_coverage(-prediction.total, (prediction.mean - self.rows.y).square().mean(1))
        wrong = ~metrics.correct(self.task, prediction, self.rows.y, thresholds)
        return metrics.risk_coverage(metrics.confidence(self.task, prediction, thresholds), wrong)

    def mistakes(
        self, prediction: Prediction, thresholds: Tensor | None, numbers: Sequence[int]
    ) -> list[Results]:
        """The most confident errors. `numbers` gives each row's place in its file.

        Inputs with a `shown(row)` have the last word on how one of their rows is shown.
        """
        if self.task.kind == "regression":
            return []
        prediction, targets = self.pooled(prediction), self.rows.y
        thresholds = None if self.coarse else thresholds
        sure = metrics.confidence(self.task, prediction, thresholds)
        before = None if self.baseline is None else metrics.confidence(self.task, self.baseline)
        wrong = (~metrics.correct(self.task, prediction, targets, thresholds)).nonzero()[:, 0]
        worst = wrong[sure[wrong].argsort(descending=True, stable=True)[:_MISTAKES]]
        truths = label_names(self.task, targets[worst])
        answers = label_names(self.task, metrics.predicted(self.task, prediction, thresholds)[worst])
        texts = getattr(self.rows.inputs, "texts", None)
        shown: Any = getattr(self.rows.inputs, "shown", lambda row: {})
        return [
            {
                "row": numbers[row],
                "text": None if texts is None else texts[row],
                "label": _joined(truth),
                "prediction": _joined(answer),
                "confidence": sure[row].item(),
                "map_confidence": None if before is None else before[row].item(),
            }
            | shown(row)
            for row, truth, answer in zip(worst.tolist(), truths, answers, strict=True)
        ]


def _joined(labels: str | list[str]) -> str:
    return labels if isinstance(labels, str) else ", ".join(labels) or "(none)"
