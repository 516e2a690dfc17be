"""`calibrant answer`."""

from typing import Annotated

import calibrant
from calibrant.cli import options as shared
from calibrant.cli.options import argument, option
from calibrant.cli.output import show
from calibrant.methods.qa.registry import SCORES

_METHODS = f"From {', '.join(SCORES)}. The default leaves out those with dropout passes."


def answer(
    model: Annotated[str, argument("MODEL", "An extractive or generative model's name or folder.")],
    val: Annotated[str, option("FILE", "Questions with answers: SQuAD JSON, TruthfulQA CSV, or a table.")],
    out: shared.Out,
    test: shared.Test = None,
    holdout: shared.Holdout = None,
    methods: Annotated[str | None, option("A,B|all", _METHODS)] = None,
    member: shared.Member = None,
    passes: Annotated[int | None, option("N", "Dropout passes for each question. The default is 10.")] = None,
    min_accuracy: shared.MinAccuracy = None,
    confidence: shared.Confidence = 0.9,
    judge: Annotated[
        str | None, option("NAME", "What counts as right: exact-match, f1, contains or closest-reference.")
    ] = None,
    question_column: Annotated[
        str | None, option("C", "The column of questions, if it is not found.")
    ] = None,
    context_column: Annotated[str | None, option("C", "The column of passages, if it is not found.")] = None,
    answer_column: Annotated[
        str | None, option("C", "The column of right answers, if it is not found.")
    ] = None,
    group_column: shared.GroupColumn = None,
    prompt: Annotated[
        str | None, option("TEXT", "A generative model's prompt, with {question} and {context}.")
    ] = None,
    max_length: Annotated[int | None, option("N", "Tokens in a window, or in a prompt.")] = None,
    max_new_tokens: Annotated[
        int | None, option("N", "Tokens in a generated answer. The default is 32.")
    ] = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    seed: shared.Seed = 0,
    encoding: shared.Encoding = None,
    revision: shared.Revision = None,
    dtype: shared.DType = None,
    device: shared.Device = None,
) -> None:
    """Teach a question-answering model when not to answer."""
    show(calibrant.answer(**locals()).results, out)
