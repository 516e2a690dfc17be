"""A saved question-answering predictor at work."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from calibrant.core.encoded import Progress, no_progress
from calibrant.core.errors import InputError
from calibrant.core.results import Results
from calibrant.data import Columns
from calibrant.data.qa import QuestionColumns, stream_questions
from calibrant.data.qa_judges import Question
from calibrant.models.qa.answerer import Answerer
from calibrant.models.qa.evidence import Answer, Reading
from calibrant.models.qa.opening import open_answerer
from calibrant.models.weights import OWN
from calibrant.serving.deployed import LoadOptions
from calibrant.sources.frames import beside
from calibrant.sources.references import reopen, save_with_models
from calibrant.storage.answer import AnswerPackage

log = logging.getLogger("calibrant")
TASK = "question-answering"


def gather(
    models: Sequence[Answerer],
    questions: Sequence[Question],
    passes: int,
    seed: int,
    *,
    cache: bool,
    progress: Progress = no_progress,
) -> list[Answer]:
    """The first model's answers, with `passes` dropout passes and each other model's view of them."""
    main, *members = models
    answers = main.answer(questions, cache=cache, progress=progress)
    if passes:
        answers = main.with_dropout(questions, answers, passes, seed, cache=cache, progress=progress)
    for member in members:
        answers = member.as_member(questions, answers, cache=cache, progress=progress)
    return answers


def truncation_warnings(count: int, split: str, reading: Reading) -> list[str]:
    part = "question" if reading.kind == "extractive" else "passage"
    text = (
        f"In {count:,} {split} rows, the end of the {part} was cut off to fit {reading.max_length:,} tokens. "
        "Shorten them, or raise --max-length if the model allows."
    )
    return [text] if count else []


@dataclass(frozen=True)
class DeployedAnswerer:
    """A package with its models open."""

    package: AnswerPackage
    models: tuple[Answerer, ...]

    @staticmethod
    def open(package: AnswerPackage, folder: Path, options: LoadOptions) -> "DeployedAnswerer":
        models = reopen(
            package.models,
            folder,
            options.model,
            options.member,
            lambda source, reference: open_answerer(
                source,
                package.reading,
                tokenizer=options.tokenizer,
                device=options.device,
                # A record that names no precision is of a model that ran as it does by default.
                dtype=options.dtype or (None if reference.dtype == OWN else reference.dtype),
                trust_remote_code=options.trust_remote_code,
            ),
        )
        return DeployedAnswerer(package, models)

    @property
    def method(self) -> str:
        return self.package.method

    @property
    def task(self) -> str:
        return TASK

    @property
    def labels(self) -> tuple[str, ...]:
        return ()

    def frame(self, answers: Sequence[Answer], log_odds: Tensor) -> pd.DataFrame:
        columns = {
            "prediction": pd.Series([answer.text for answer in answers], dtype=str),
            "confidence": log_odds.sigmoid().numpy(),
        }
        if self.package.certificate is not None:
            columns["abstain"] = (~self.package.certificate.answers(log_odds)).numpy()
        return pd.DataFrame(columns)

    def frames(self, data: Any, columns: Columns) -> Iterator[pd.DataFrame]:
        package, truncated = self.package, 0
        named = QuestionColumns(columns.text, columns.text_pair)
        for table, questions in stream_questions(data, named, package.columns):
            if not questions:
                yield beside(table.frame, self.frame([], torch.zeros(0, dtype=torch.float64)))
                return
            answers = gather(self.models, questions, package.score.dropout_passes, package.seed, cache=False)
            truncated += sum(answer.truncated for answer in answers)
            yield beside(table.frame, self.frame(answers, package.score.log_odds(answers)))
        for warning in truncation_warnings(truncated, "input", package.reading):
            log.warning(warning)

    def evaluate(self, data: Any, columns: Columns, label_map: Any, seed: int, progress: Progress) -> Results:
        raise InputError(
            f"evaluate takes a classifier or regressor, and this predictor's task is {TASK}. "
            "Run answer again, with these questions as --test."
        )

    def save(self, path: str | os.PathLike[str], include_model: bool) -> None:
        save_with_models(
            path, self.models, include_model, lambda models: replace(self.package, models=models)
        )
