"""What each score made of the judged answers, as plain results."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from calibrant.core.likelihood import Bernoulli
from calibrant.core.results import Results
from calibrant.core.task import Task
from calibrant.data.cells import counted
from calibrant.data.qa_judges import Question
from calibrant.decisions.certify import Certificate
from calibrant.decisions.policy import failed_promises
from calibrant.engine.splitting import Part
from calibrant.methods.qa.fitting import FittedScore
from calibrant.methods.qa.registry import SCORES
from calibrant.methods.registry import BASELINE
from calibrant.metrics import reliability, risk_coverage
from calibrant.metrics.qa import AnswerScorer
from calibrant.models.qa.evidence import Answer, Reading
from calibrant.storage.answer import AnswerPackage

_IS_RIGHT = Task("binary", ("wrong", "right"))
_MISTAKES = 10
_FEWEST_TO_LEARN = 20  # right answers, and wrong ones


@dataclass(frozen=True)
class JudgedSplit:
    """A split's answers and whether each is right. `score` adds each method's log odds, and their cost."""

    part: Part
    questions: list[Question]
    answers: list[Answer]
    right: Tensor
    log_odds: dict[str, Tensor] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)

    def score(self, name: str, fit: FittedScore, *, out_of_fold: bool) -> None:
        start, score = time.perf_counter(), fit.score
        self.log_odds[name] = fit.out_of_fold if out_of_fold else score.log_odds(self.answers)
        stages = ["plain", *["dropout"] * bool(score.dropout_passes), *["members"] * score.uses_members]
        forward = sum(answer.seconds[stage] for answer in self.answers for stage in stages)
        self.seconds[name] = time.perf_counter() - start + forward


def assess(
    splits: Mapping[str, JudgedSplit], fitted: Mapping[str, FittedScore], chosen: AnswerPackage, seed: int
) -> Results:
    test = splits["test"]
    scorers = {
        name: AnswerScorer(judged.right, judged.part.groups, judged.log_odds[BASELINE], seed)
        for name, judged in splits.items()
    }
    methods = {
        name: {
            "status": "ok",
            "reason": None,
            "summary": SCORES[name].summary,
            "diagnostics": {"signals": list(fit.score.weights)},
            "fit_seconds": fit.seconds,
            "predict_seconds": test.seconds[name],
            "passes": 1 + fit.score.dropout_passes + fit.score.uses_members * len(test.answers[0].members),
            "metrics": {
                split: scorers[split].score(splits[split].log_odds[name]) for split in ("val", "test")
            },
        }
        for name, fit in fitted.items()
    }
    probabilities = {
        name: Bernoulli().point(test.log_odds[name][:, None]) for name in (BASELINE, chosen.method)
    }
    results: Results = {
        "splits": {
            name: _describe(judged) | {"accuracy": scorers[name].accuracy} for name, judged in splits.items()
        },
        "methods": methods,
        "risk_coverage": {name: risk_coverage(test.log_odds[name], ~test.right) for name in fitted},
        "reliability": {
            "test": {
                name: reliability(_IS_RIGHT, stated, test.right[:, None].double(), test.part.groups)
                for name, stated in probabilities.items()
            }
        },
        "mistakes": _mistakes(test, chosen.method),
    }
    if chosen.certificate is not None:
        results["abstention"] = _abstention(test, chosen.method, chosen.certificate)
    return results | {
        "verdict": " ".join([*failed_promises(results), *_losses(results, chosen), _verdict(results, chosen)])
    }


def _describe(judged: JudgedSplit) -> Results:
    return {
        "role": judged.part.role,
        "rows": len(judged.part),
        "groups": len(np.unique(judged.part.groups)),
        "unanswerable": sum(not question.answers for question in judged.questions),
        "no_answer": sum(not answer.text for answer in judged.answers),
    }


def _mistakes(test: JudgedSplit, name: str) -> list[Results]:
    order = test.log_odds[name].argsort(descending=True, stable=True)
    return [
        {
            "row": test.part.rows[row] + 1,
            "question": test.questions[row].text,
            "prediction": test.answers[row].text,
            "answers": test.questions[row].answers,
            "confidence": test.log_odds[name][row].sigmoid(),
            "map_confidence": test.log_odds[BASELINE][row].sigmoid(),
        }
        for row in order[~test.right[order]][:_MISTAKES].tolist()
    ]


def _abstention(test: JudgedSplit, name: str, certificate: Certificate) -> Results:
    answered = certificate.answers(test.log_odds[name])
    statement = certificate.statement
    if not certificate.certified and len(np.unique(test.part.groups)) < len(test.part):
        statement += " The questions of one passage or group count as one row."
    return {
        "target": certificate.min_accuracy,
        "confidence": certificate.confidence,
        "certified": certificate.certified,
        "score": name,
        "holdout_rows": certificate.rows,
        "rows_needed": certificate.rows_needed,
        "statement": statement,
        "rows": len(answered),
        "answered": answered.double().mean().item(),
        "accuracy": test.right[answered].double().mean().item() if answered.any() else None,
    }


def _losses(results: Results, chosen: AnswerPackage) -> list[str]:
    change = results["methods"][chosen.method]["metrics"]["test"]["aurc_change"]
    worse = change["low"] is not None and change["low"] > 0
    return ["On test the predictor ranks answers worse than the model's own probability does."] * worse


def _verdict(results: Results, chosen: AnswerPackage) -> str:
    accuracy = results["splits"]["test"]["accuracy"]["value"]
    opening = f"By the {chosen.judge} judge, the model gets {accuracy:.1%} of the test questions right."
    if chosen.method == BASELINE:
        rivals = len(results["methods"]) > 1
        return opening + " On val, no score ranked its answers better than its own probability." * rivals
    change = results["methods"][chosen.method]["metrics"]["test"]["aurc_change"]
    if change["value"] is None:
        return f"{opening} The {chosen.method} score was selected on val."
    clear = change["low"] is not None and (change["high"] < 0 or change["low"] > 0)
    return (
        f"{opening} The {chosen.method} score was selected on val. On test, its AURC is "
        f"{abs(change['value']):.1%} {'above' if change['value'] > 0 else 'below'} that of the model's own "
        f"probability{'' if clear else ', which may be noise'}."
    )


def sample_warnings(splits: Mapping[str, JudgedSplit], reading: Reading) -> list[str]:
    """What makes these questions a poor basis for a score."""
    val, warnings = splits["val"], []
    right = int(val.right.sum())
    if min(right, len(val.right) - right) < _FEWEST_TO_LEARN:
        advice = (
            "Check that --judge suits these answers" if 10 * right < len(val.right) else "Give more questions"
        )
        warnings.append(
            f"Val has {counted(right, 'right answer')} and {counted(len(val.right) - right, 'wrong one')}, too "
            f"few to choose a score with any certainty. {advice}."
        )
    counts = {name: _describe(judged) for name, judged in splits.items()}
    if not reading.allow_null and any(found["unanswerable"] for found in counts.values()):
        warnings.append(
            'Every val question has an answer, so the model was never allowed to reply "no answer". The '
            "unanswerable questions of the other splits all count as wrong. Put some in val."
        )
    if 10 * counts["val"]["no_answer"] < counts["val"]["unanswerable"]:
        warnings.append(
            f"{counts['val']['unanswerable']:,} val questions have no answer, but the model said so "
            f"{counts['val']['no_answer']:,} times. It may never have been trained to."
        )
    return warnings
