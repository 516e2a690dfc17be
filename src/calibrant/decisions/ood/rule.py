"""The detector that a predictor saves."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from calibrant.core.encoded import Encoded
from calibrant.core.errors import InputError
from calibrant.core.privacy import just_above
from calibrant.core.records import Record
from calibrant.core.task import Task
from calibrant.decisions.certify import independent_rows, percent
from calibrant.decisions.drift.two_sample import describe
from calibrant.decisions.ood.aggregators import Statistic, fit_scorer, one_class
from calibrant.decisions.ood.prototypes import fit_prototypes
from calibrant.decisions.ood.references import (
    FEWEST_REFERENCES,
    OUTPUTS,
    References,
    choose_references,
    layer_scores,
    views_of,
)
from calibrant.decisions.ood.scores import Energy, MaxSoftmax, Scorer
from calibrant.decisions.sets.rule import conformal_quantile, rows_for
from calibrant.decisions.targets import Targets

LOGIT_SCORES = {"max-softmax": MaxSoftmax, "energy": Energy}
_MOST_LAYERS = 8
_ALIASES = {"last-layer": "cosine-mean", "nearest-row": "rows-mean"}


@dataclass(frozen=True)
class Layerwise(Record, tag="layerwise-score"):
    """aggregator((each layer's score − centre) / scale). `classifier` says whether logits name a class."""

    scorers: dict[str, Scorer]
    centre: Tensor
    scale: Tensor
    aggregator: Scorer
    classifier: bool

    def __call__(self, rows: Encoded) -> Tensor:
        scores = (layer_scores(self.scorers, rows, self.classifier) - self.centre) / self.scale
        return self.aggregator.score(scores, one_class(scores)).double()


@dataclass(frozen=True)
class Detector(Record, tag="detector"):
    """Flags the rows that score above `threshold`, which is None if its `rows` val rows were too few.

    `references` names the split that the score learned from, if any. `usual` and `likeness` describe val rows'
    scores to the drift test.
    """

    name: str
    scoring: Layerwise
    references: str | None
    false_alarm: float
    threshold: float | None
    rows: int
    usual: Tensor
    likeness: float = 0.0

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(self.scoring.scorers)

    @property
    def layers(self) -> tuple[str, ...]:
        """The depths whose pooled states `score` reads."""
        return tuple(name for name in self.reads if name not in OUTPUTS)

    def score(self, encoded: Encoded) -> Tensor:
        """(rows,), larger for more unusual rows."""
        return self.scoring(encoded)

    def flags(self, scores: Tensor) -> Tensor:
        return (
            torch.zeros_like(scores, dtype=torch.bool) if self.threshold is None else scores > self.threshold
        )

    @property
    def certified(self) -> bool:
        return self.threshold is not None

    @property
    def rows_needed(self) -> int | None:
        """The size of val that would set a threshold, if there is none."""
        if self.certified:
            return None
        return rows_for(1 - self.false_alarm) * (2 if self.references == "val" else 1)

    @property
    def statement(self) -> str:
        rate = percent(self.false_alarm)
        if not self.certified:
            return (
                f"A false-alarm rate of {rate} needs at least {self.rows_needed:,} val rows, so the "
                "out-of-distribution detector gives scores but flags nothing."
            )
        halved = " With no train split to learn from, the detector learned from the other half of val."
        return (
            f"On average, at most {rate} of ordinary rows are flagged as out of distribution. The threshold was "
            f"set on {self.rows:,} val rows.{halved if self.references == 'val' else ''}"
        )


def fit_detector(
    task: Task, train: Encoded | None, val: Encoded, targets: Targets, seed: int
) -> Detector | None:
    """The detector that `targets` names. None if it is left out, or the default has nothing to go on."""
    targets.check(task)
    name = targets.detector
    if name == "default" and views_of(val) == ["logits"]:
        name = {"binary": "max-softmax", "regression": "none"}.get(task.kind, name)
    if name == "none":
        return None
    if name in LOGIT_SCORES:
        scoring, source, spare = logit_scoring(name, task), None, val
    elif references := choose_references(task, train, val, seed):
        scoring, source, spare = (
            fit_scoring(name, references, seed),
            references.source,
            val.take(references.spare),
        )
    elif name == "default":
        return None
    else:
        raise InputError(
            f"The detector {name!r} needs at least {FEWEST_REFERENCES} distinct train rows or "
            f"{2 * FEWEST_REFERENCES} val rows. Give more rows, or use the detector 'none'."
        )
    every = scoring(spare)
    scores = every[independent_rows(len(spare), spare.groups, seed)]
    threshold = conformal_quantile(scores, 1 - targets.false_alarm)
    if threshold is not None:  # It must hold on all rows too, where a common input weighs as it occurs.
        threshold = just_above(
            max(threshold, conformal_quantile(every, 1 - targets.false_alarm) or threshold), every
        )
    return Detector(
        name, scoring, source, targets.false_alarm, threshold, len(scores), *describe(every, spare, seed)
    )


def logit_scoring(name: str, task: Task) -> Layerwise:
    scorer = LOGIT_SCORES[name](coupled=task.kind == "multiclass")
    return Layerwise({"logits": scorer}, torch.zeros(1), torch.ones(1), Statistic("mean"), classifier=True)


def fit_base(base: str, seed: int, views: Mapping[str, Tensor], classes: Tensor) -> dict[str, Scorer]:
    return {name: fit_scorer(base, states, classes, seed) for name, states in views.items()}


def fit_scoring(name: str, references: References, seed: int) -> Layerwise:
    views = views_of(references.rows)
    if name == "default":
        spread = torch.linspace(0, len(views) - 1, min(len(views), _MOST_LAYERS)).round().long().tolist()
        fit = references.fit([views[index] for index in spread], partial(fit_prototypes, seed=seed))
        aggregator = "mean"
    else:
        base, aggregator = _ALIASES.get(name, name).split("-")
        fit = references.fit(views[-1:] if name == "last-layer" else views, partial(fit_base, base, seed))
    centre, scale = fit.standardisation(aggregator)
    combine = fit_scorer(aggregator, (fit.usual - centre) / scale, one_class(fit.usual), seed)
    return Layerwise(fit.scorers, centre, scale, combine, references.classifier)
