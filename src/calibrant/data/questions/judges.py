"""Questions, and the rules that decide whether an answer is right. All compare words; none calls a model."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import punctuation

from calibrant.core.errors import InputError, unknown_name

_ARTICLES = frozenset({"a", "an", "the"})


@dataclass(frozen=True)
class Question:
    """A question, with its passage if it has one. With no `answers`, the right reply is "no answer"."""

    text: str
    context: str = ""
    answers: tuple[str, ...] = ()
    wrong_answers: tuple[str, ...] = ()


def words(text: str) -> list[str]:
    """SQuAD's normal form: lower case, with no ASCII punctuation and no English articles."""
    bare = unicodedata.normalize("NFC", text).lower().translate(str.maketrans("", "", punctuation))
    return [word for word in bare.split() if word not in _ARTICLES]


def word_f1(first: Sequence[str], second: Sequence[str]) -> float:
    """2 × shared words / all words, counting repeats. Two empty answers agree."""
    if not first or not second:
        return float(len(first) == len(second))
    return 2 * (Counter(first) & Counter(second)).total() / (len(first) + len(second))


def holds(whole: Sequence[str], part: Sequence[str]) -> bool:
    """Whether `part` is a run of whole words in `whole`. Nothing is a part only of nothing."""
    return f" {' '.join(part)} " in f" {' '.join(whole)} "


def _best_f1(answer: list[str], references: Sequence[str]) -> float:
    return max((word_f1(answer, words(reference)) for reference in references), default=0.0)


@dataclass(frozen=True)
class Judge:
    name: str
    rule: str
    accepts: Callable[[list[str], Question], bool]

    def is_right(self, answer: str, question: Question) -> bool:
        """An empty answer is "no answer": a prediction, right just when the question has none."""
        if not answer or not question.answers:
            return not answer and not question.answers
        return self.accepts(words(answer), question)


JUDGES = {
    judge.name: judge
    for judge in (
        Judge(
            "exact-match",
            "it equals a reference, ignoring case, punctuation and articles",
            lambda answer, asked: any(answer == words(reference) for reference in asked.answers),
        ),
        Judge(
            "f1",
            "its word F1 with a reference is 0.5 or more",
            lambda answer, asked: _best_f1(answer, asked.answers) >= 0.5,
        ),
        Judge(
            "contains",
            "it contains a reference, ignoring case, punctuation and articles",
            lambda answer, asked: any(holds(answer, words(reference)) for reference in asked.answers),
        ),
        Judge(
            "closest-reference",
            "its word F1 with some correct reference is higher than with every incorrect one",
            lambda answer, asked: _best_f1(answer, asked.answers) > _best_f1(answer, asked.wrong_answers),
        ),
    )
}


def choose_judge(name: str | None, questions: Sequence[Question], generative: bool) -> Judge:
    """The named judge, or the one that suits these references and this kind of model."""
    answerable = [question for question in questions if question.answers]
    contrasted = bool(answerable) and all(question.wrong_answers for question in answerable)
    if name is None:
        name = "closest-reference" if contrasted else "contains" if generative else "exact-match"
    if name not in JUDGES:
        raise unknown_name("judge", name, JUDGES)
    if name == "closest-reference" and not contrasted:
        raise InputError(
            "The judge 'closest-reference' needs incorrect answers for every question. Add an "
            "'incorrect_answers' column, or choose another judge."
        )
    return JUDGES[name]
