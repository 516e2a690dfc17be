"""`answer`."""

from collections.abc import Sequence
from typing import Any

from calibrant.commands.answer.run import AnswerRequest, run_answer
from calibrant.core.arguments import PathLike, as_list, decoding
from calibrant.data.qa import QuestionColumns
from calibrant.engine.progress import progress_bar
from calibrant.engine.results import Comparison, check_output


@decoding
def answer(
    model: Any,
    *,
    val: Any,
    test: Any = None,
    holdout: Any = None,
    methods: str | Sequence[str] | None = None,
    member: Any = None,
    passes: int | None = None,
    min_accuracy: float | None = None,
    confidence: float = 0.9,
    judge: str | None = None,
    question_column: str | None = None,
    context_column: str | None = None,
    answer_column: str | None = None,
    group_column: str | None = None,
    prompt: str | None = None,
    max_length: int | None = None,
    max_new_tokens: int | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    seed: int = 0,
    encoding: str | None = None,
    revision: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    out: PathLike | None = None,
) -> Comparison:
    """Give a question-answering model a confidence for each answer, chosen by out-of-fold AURC on `val`.

    `model` is the name or folder of an extractive, causal or encoder-decoder transformers model, or the model
    itself. Each split is SQuAD's JSON, TruthfulQA's CSV, or any table of questions and answers.
    With `out`, the report, results and predictor are written there. docs/answer.md describes every argument.
    """
    request = AnswerRequest(
        model=model,
        val=val,
        test=test,
        holdout=holdout,
        methods=methods,
        member=as_list(member),
        passes=passes,
        min_accuracy=min_accuracy,
        confidence=confidence,
        judge=judge,
        columns=QuestionColumns(question_column, context_column, answer_column, group_column),
        prompt=prompt,
        max_length=max_length,
        max_new_tokens=max_new_tokens,
        tokenizer=tokenizer,
        trust_remote_code=trust_remote_code,
        revision=revision,
        dtype=dtype,
        device=device,
        seed=seed,
    )
    check_output(out, "answer", predictor=True)
    with progress_bar() as progress:
        result = Comparison(*run_answer(request, progress))
    if out is not None:
        result.save(out)
    return result
