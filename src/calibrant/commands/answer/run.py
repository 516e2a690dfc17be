"""Answer the questions, fit each score on val, choose one there, and only then look at test."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch

from calibrant.commands.answer.findings import JudgedSplit, assess, sample_warnings
from calibrant.commands.answer.splitting import lay_out_questions
from calibrant.core.encoded import Progress
from calibrant.core.errors import InputError, unknown_name
from calibrant.core.results import Results, header, strict
from calibrant.core.settings import check_choice, check_count, check_number
from calibrant.data import assign_folds
from calibrant.data.qa import LabelledQuestions, QuestionColumns, read_labelled
from calibrant.data.qa_judges import JUDGES, Judge, Question, choose_judge
from calibrant.decisions.certify import Certificate, certify
from calibrant.engine.splitting import FOLDS, Part
from calibrant.methods.qa.fitting import FittedScore, Validation
from calibrant.methods.qa.registry import chosen_scores
from calibrant.metrics import aurc
from calibrant.models.qa.answerer import Answerer
from calibrant.models.qa.evidence import Reading
from calibrant.models.qa.opening import open_answerer, open_member
from calibrant.serving.answerer import TASK, DeployedAnswerer, gather, truncation_warnings
from calibrant.sources.references import reference_to
from calibrant.storage.answer import AnswerPackage

log = logging.getLogger("calibrant")
DEFAULT_PASSES = 10


@dataclass(frozen=True, kw_only=True)
class AnswerRequest:
    """A model and its questions, as the user gave them."""

    model: Any
    val: Any
    test: Any = None
    holdout: Any = None
    methods: str | Sequence[str] | None = None
    member: Sequence[Any] = ()
    passes: int | None = None
    min_accuracy: float | None = None
    confidence: float = 0.9
    judge: str | None = None
    columns: QuestionColumns = field(default_factory=QuestionColumns)
    prompt: str | None = None
    max_length: int | None = None
    max_new_tokens: int | None = None
    tokenizer: Any = None
    trust_remote_code: bool = False
    revision: str | None = None
    dtype: str | None = None
    device: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("seed", self.seed, least=0)
        check_count("passes", self.passes, least=2, optional=True)
        check_count("max_length", self.max_length, optional=True)
        check_count("max_new_tokens", self.max_new_tokens, optional=True)
        check_number("min_accuracy", self.min_accuracy, below=1, optional=True)
        check_number("confidence", self.confidence, below=1)
        if self.judge is not None:
            check_choice("judge", self.judge, JUDGES)
        if self.val is None:
            raise InputError("There is no val split. Give questions that the model was not trained on.")
        if self.holdout is not None and self.min_accuracy is None:
            raise InputError(
                "A holdout split serves only to certify a target. Add --min-accuracy, or leave it out."
            )
        if self.prompt is not None and "{question}" not in str(self.prompt):
            raise InputError(
                f"The prompt {self.prompt!r} has no {{question}}. Put that where the question goes."
            )


@dataclass(frozen=True)
class AnswerContest:
    """Every fitted score as a predictor, and what each made of each split. On val, that is out of fold."""

    splits: dict[str, JudgedSplit]
    fitted: dict[str, DeployedAnswerer]

    def deployed(self, name: str) -> DeployedAnswerer:
        return self.fitted[name]

    def frame(self, name: str, split: str) -> pd.DataFrame:
        """Indexed by each question's position in the data that it came from."""
        if name not in self.fitted:
            raise unknown_name("fitted method", name, self.fitted)
        if split not in self.splits:
            raise unknown_name("split", split, self.splits)
        judged = self.splits[split]
        frame = self.fitted[name].frame(judged.answers, judged.log_odds[name])
        frame.insert(0, "question", [question.text for question in judged.questions])
        return frame.assign(correct=judged.right.numpy()).set_axis(judged.part.rows)


def run_answer(request: AnswerRequest, progress: Progress) -> tuple[Results, AnswerContest]:
    start, seed = time.perf_counter(), int(request.seed)
    entries = chosen_scores(request.methods, bool(request.member))
    passes = int(request.passes or DEFAULT_PASSES) if any(entry.dropout for entry in entries) else 0
    if request.passes and not passes:
        raise InputError(
            "--passes has no effect here. Add mc-dropout or composed to --methods, or leave it out."
        )
    given = _read(request)
    layout = lay_out_questions(given, holdout=request.min_accuracy is not None, seed=seed)
    asked = {
        name: [given[part.source].questions[row] for row in part.rows] for name, part in layout.parts.items()
    }
    everything = [question for questions in asked.values() for question in questions]
    models = _open(request, given["val"].questions)
    main = models[0]
    judge = choose_judge(request.judge, everything, main.reading.kind != "extractive")
    main.check(everything)

    encode_start, splits = time.perf_counter(), {}
    for name, part in layout.parts.items():
        splits[name] = _judged(models, part, asked[name], judge, passes, seed, progress)
    fit_start = time.perf_counter()
    fitted = _fit(splits["val"], [entry.name for entry in entries], seed, progress)
    risks = {name: round(aurc(fit.out_of_fold, ~splits["val"].right), 12) for name, fit in fitted.items()}
    selected, fit_seconds = min(risks, key=risks.__getitem__), time.perf_counter() - fit_start

    deployed = {}
    for name, fit in fitted.items():
        for split, judged in splits.items():
            judged.score(name, fit, out_of_fold=split == "val")
        used = models if fit.score.uses_members else models[:1]
        references = tuple(map(reference_to, used))
        certificate = _certificate(request, splits, name)
        package = AnswerPackage(
            name, fit.score, certificate, main.reading, judge.name, given["val"].columns, seed, references
        )
        deployed[name] = DeployedAnswerer(package, used)

    warnings = sample_warnings(splits, main.reading) + layout.warnings
    warnings += [warning for split in given.values() for warning in split.warnings]
    for name, judged in splits.items():
        warnings += truncation_warnings(
            sum(answer.truncated for answer in judged.answers), name, main.reading
        )
    results = header("answer", seed) | {
        "task": TASK,
        "model": main.name,
        "reading": vars(main.reading),
        "judge": {"name": judge.name, "rule": judge.rule},
        "dropout": {"passes": passes, "inserted": not main.has_dropout} if passes else None,
        "selected": selected,
        "selection": {"folds": FOLDS, "metric": "aurc"},
        "notes": [f"{split.note}." for split in given.values()] + layout.notes,
        "warnings": warnings,
        **assess(splits, fitted, deployed[selected].package, seed),
    }
    seconds = {"encode": fit_start - encode_start, "fit": fit_seconds, "total": time.perf_counter() - start}
    return strict(results | {"seconds": seconds}), AnswerContest(splits, deployed)


def _read(request: AnswerRequest) -> dict[str, LabelledQuestions]:
    sources = {name: getattr(request, name) for name in ("val", "holdout", "test")}
    given = {
        name: read_labelled(data, name, request.columns) for name, data in sources.items() if data is not None
    }
    for split in given.values():
        log.info(split.note)
    has_passages = {
        name: any(question.context for question in split.questions) for name, split in given.items()
    }
    for name in (name for name in given if has_passages[name] != has_passages["val"]):
        raise InputError(f"Only one of val and {name} has passages. Give both the same columns.")
    if request.prompt is not None and ("{context}" in request.prompt) != has_passages["val"]:
        problem = (
            "lacks {context}, but the questions have"
            if has_passages["val"]
            else "has {context}, but no question has"
        )
        raise InputError(f"The prompt {problem} passages. Make the two agree.")
    if not has_passages["val"]:
        given["val"] = replace(given["val"], columns=replace(given["val"].columns, context=None))
    return given


def _open(request: AnswerRequest, val: Sequence[Question]) -> tuple[Answerer, ...]:
    """The model may reply "no answer" only if some val question has none."""
    reading = Reading(
        max_length=int(request.max_length or 0),
        allow_null=any(not question.answers for question in val),
        max_new_tokens=int(request.max_new_tokens or 0),
        prompt=request.prompt,
    )
    options = {
        name: getattr(request, name)
        for name in ("tokenizer", "revision", "dtype", "device", "trust_remote_code")
    }
    main = open_answerer(request.model, reading, **options)
    return main, *(open_member(member, main, **options) for member in request.member)


def _judged(
    models: Sequence[Answerer],
    part: Part,
    questions: list[Question],
    judge: Judge,
    passes: int,
    seed: int,
    progress: Progress,
) -> JudgedSplit:
    def named(what: str, done: int, total: int) -> None:
        progress(f"{part.role}: {what}", done, total)

    answers = gather(models, questions, passes, seed, cache=True, progress=named)
    right = [
        judge.is_right(answer.text, question) for answer, question in zip(answers, questions, strict=True)
    ]
    return JudgedSplit(part, questions, answers, torch.tensor(right))


def _fit(val: JudgedSplit, names: Sequence[str], seed: int, progress: Progress) -> dict[str, FittedScore]:
    folds = torch.from_numpy(assign_folds(val.part.groups, val.right.long().numpy(), FOLDS, seed))
    validation, fitted = Validation(val.answers, val.right, folds, seed), {}
    progress("methods", 0, len(names))
    for name in names:
        fitted[name] = validation.cross_fit(name)
        progress("methods", len(fitted), len(names))
    return fitted


def _certificate(request: AnswerRequest, splits: dict[str, JudgedSplit], name: str) -> Certificate | None:
    if request.min_accuracy is None:
        return None
    val, holdout = splits["val"], splits["holdout"]
    return certify(
        val.log_odds[name],
        val.right,
        holdout.log_odds[name],
        holdout.right,
        float(request.min_accuracy),
        float(request.confidence),
        groups=torch.from_numpy(holdout.part.groups),
        seed=int(request.seed),
    )
