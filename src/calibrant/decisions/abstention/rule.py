"""Choose on val how to rank rows by safety, then certify a threshold on holdout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.core.likelihood import PROBABILITY_FLOOR, Bernoulli
from calibrant.core.prediction import Prediction
from calibrant.core.records import Record
from calibrant.core.ridge import fit_ridge
from calibrant.data import assign_folds
from calibrant.decisions.certify import Certificate, certify
from calibrant.metrics import aurc

_FOLDS = 5
_FEWEST_TO_LEARN = 20  # right rows, and wrong ones


@dataclass(frozen=True)
class Signals:
    """What is known about some rows without their labels."""

    prediction: Prediction
    confidence: Tensor
    flagged: Tensor | None

    def scores(self) -> dict[str, Tensor]:
        """Each fixed score, larger when safer."""
        scores = {"confidence": self.confidence.double(), "entropy": -self.prediction.total}
        if self.prediction.epistemic is not None:
            scores["mutual-information"] = -self.prediction.epistemic
        return scores

    def features(self) -> Tensor:
        """The combiner's inputs: the log-odds of the confidence, and the logarithm of each uncertainty."""
        confidence, *others = self.scores().values()
        logs = [(-score).clamp_min(PROBABILITY_FLOOR).log() for score in others]
        return torch.stack([confidence.logit(PROBABILITY_FLOOR), *logs], 1)

    def unless_flagged(self, scores: Tensor) -> Tensor:
        return scores if self.flagged is None else scores.masked_fill(self.flagged, -torch.inf)


@dataclass(frozen=True)
class Judged:
    """Labelled rows: their signals, whether each prediction was right, and their groups."""

    signals: Signals
    correct: Tensor
    groups: Tensor | None


@dataclass(frozen=True)
class Abstention(Record, tag="abstention"):
    """`weights` belongs to the `learned` score, which is the log-odds of being right."""

    score: str
    certificate: Certificate
    weights: Tensor | None = None

    def abstains(self, signals: Signals) -> Tensor:
        return ~self.certificate.answers(_safety(signals, self.score, self.weights))


def fit_abstention(
    val: Judged, holdout: Judged, min_accuracy: float, confidence: float, seed: int
) -> Abstention:
    """Take the score with the lowest AURC on val. Holdout is read only by the certificate."""
    candidates = val.signals.scores()
    if (learned := _learned_out_of_fold(val, seed)) is not None:
        candidates["learned"] = learned
    risks = {name: round(float(aurc(scores, ~val.correct)), 12) for name, scores in candidates.items()}
    name = min(risks, key=risks.__getitem__)
    weights = _learn(val.signals.features(), val.correct) if name == "learned" else None
    certificate = certify(
        val.signals.unless_flagged(candidates[name]),
        val.correct,
        _safety(holdout.signals, name, weights),
        holdout.correct,
        min_accuracy,
        confidence,
        groups=holdout.groups,
        seed=seed,
    )
    return Abstention(name, certificate, weights)


def _safety(signals: Signals, name: str, weights: Tensor | None) -> Tensor:
    scores = signals.scores()[name] if weights is None else _log_odds(signals.features(), weights)
    return signals.unless_flagged(scores)


def _log_odds(features: Tensor, weights: Tensor) -> Tensor:
    return (features * weights[:-1]).sum(1) + weights[-1]


def _learn(features: Tensor, correct: Tensor) -> Tensor:
    return fit_ridge(Bernoulli(), features, correct[:, None], 1.0, bias_penalty=1.0, tolerance=1e-3)[0]


def _learned_out_of_fold(val: Judged, seed: int) -> Tensor | None:
    """None if there are too few right or wrong rows to learn from."""
    groups = torch.arange(len(val.correct)) if val.groups is None else val.groups
    if min(len(groups[val.correct].unique()), len(groups[~val.correct].unique())) < _FEWEST_TO_LEARN:
        return None
    features = val.signals.features()
    folds = torch.from_numpy(assign_folds(groups.numpy(), val.correct.long().numpy(), _FOLDS, seed))
    scores = torch.empty(len(features), dtype=torch.float64)
    for fold in folds.unique():
        held = folds == fold
        scores[held] = _log_odds(features[held], _learn(features[~held], val.correct[~held]))
    return scores
