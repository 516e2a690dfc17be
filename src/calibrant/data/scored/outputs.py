"""Which columns of a file of scores hold the model's outputs, and which class each is for."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrant.core.columns import Columns
from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.data.cells import as_number, as_text, fold, listed, share
from calibrant.data.columns import as_flag, free_columns, is_counter, is_numeric, is_whole, named_columns
from calibrant.data.names import (
    LABEL_NAMES,
    PREDICTION_WORDS,
    is_id_name,
    is_label_name,
    is_opposite,
    is_saved_index,
    words,
)
from calibrant.data.scored.likeness import in_unit, summing_to_one, unlike_logits
from calibrant.data.scored.scores import CENSORED, KIND_WORDS, ScoreKind, as_vector, read_scores
from calibrant.data.table import Table
from calibrant.data.targets.labels import read_tokens
from calibrant.data.targets.vocabulary import TRUTH, Vocabulary, as_index

_SCORE_WORDS = KIND_WORDS["logits"] | KIND_WORDS["probs"] | {"score", "scores", "output", "outputs"}
_SCORE_WORDS |= PREDICTION_WORDS | {"predict"}
_FILLERS = frozenset({"y", "model", "raw", "log"})
_SUMMARIES = frozenset(
    {"confidence", "conf", "max", "top", "top1", "entropy", "margin", "uncertainty", "loss", "nll", "correct"}
    | {"weight", "weights", "timestamp", "latency", "threshold", "sum", "total", "propensity"}
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_SETTLE = "Name the columns of scores with --score-columns."

Family = dict[str, str]
"""Columns whose names have the same start or end, by what is left of each name."""


@dataclass(frozen=True)
class Outputs:
    """`columns` hold `count` outputs, in the order of `labels`. Those are None where nothing names them."""

    columns: tuple[str, ...]
    labels: tuple[str, ...] | None
    count: int


def choose_outputs(table: Table, columns: Columns, kind: ScoreKind, names: Sequence[str] | None) -> Outputs:
    """Those of a first file, with its labels as the evidence. `names` are the user's, one for each output."""
    columns = named_columns(table, columns)
    search = _Search(table, columns, kind, columns.scores)
    found = search.named() if columns.scores else search.classes(names)
    if len(found) == 1:
        ((name, column),) = found.items()
        if _holds_vectors(table, column):
            return Outputs((column,), tuple(names) if names else None, read_scores(table, [column]).shape[1])
        anonymous = words(name) <= _SCORE_WORDS | _FILLERS or not table.header
        own = search.answered(column) or (None if anonymous else (name,))
        return Outputs((column,), tuple(names) if names else own, 1)
    numbered = all(as_number(name) is not None for name in found)
    order = list(found)
    if numbered and not (columns.scores and (names or not table.header)):
        order.sort(key=float)
    if names is not None and not (columns.scores or numbered):
        matched = _matched(found, names)
        if matched is None and len(found) == len(names):
            raise _no_column(table, found, names)
        return Outputs(tuple(matched or found.values()), tuple(names), len(matched or found))
    if names is None and len(order) == 2 and is_opposite(order[1], order[0]):
        order.reverse()  # so that 1 and true mean "yes", wherever its column stands
    generic = not table.header or order == list(map(str, range(len(order))))
    labels = names or (None if generic else order)
    return Outputs(tuple(found[name] for name in order), tuple(labels) if labels else None, len(order))


def find_outputs(
    table: Table, columns: Columns, task: Task, kind: ScoreKind, usual: Sequence[str]
) -> list[str]:
    """The columns of a known task, in the order of its labels. One may serve a binary task, or hold lists.

    `usual` are those of the first file. Others stand in for them if they name the classes, or the user does.
    """
    known = [name for name in map(table.find, usual) if name is not None]
    whole = bool(usual) and len(known) == len(usual)
    if whole and (set(known) == set(columns.scores) if columns.scores else table.header):
        return known
    search = _Search(table, columns, kind, columns.scores)
    if not table.header:
        only_scores = len(search.free) == len(usual or task.labels) or len(search.free) == task.width
        return list(columns.scores or (search.free if only_scores else search.unnamed()))
    for _, family in search.families:
        if matched := _matched(family, task.labels) or _matched(family, task.labels, by_index=True):
            return matched
    if columns.scores:
        return list(columns.scores)
    if vectors := search.vectors():
        return list(vectors.values())
    vocabulary = Vocabulary(task.labels)
    named = {vocabulary.by_name(n): c for _, family in search.families[::-1] for n, c in family.items()}
    if task.kind == "binary" and 1 in named and 0 not in named:
        return [named[1]]
    if len(usual) == 1:
        raise InputError(
            f"{table.name} has no column {usual[0]!r}, which held the scores in val. {table.describe_columns()} "
            f"{_SETTLE}"
        )
    if task.width == 1 and 0 not in named and (lone := search.lone(3)):
        return list(lone.values())
    raise _no_column(
        table, {task.labels[i]: column for i, column in named.items() if i is not None}, task.labels
    )


def _matched(family: Family, labels: Sequence[str], *, by_index: bool = False) -> list[str] | None:
    vocabulary = Vocabulary(labels)
    found = {(vocabulary.by_index if by_index else vocabulary.by_name)(n): c for n, c in family.items()}
    return [found[i] for i in range(len(labels))] if set(found) >= set(range(len(labels))) else None


def _no_column(table: Table, family: Family, labels: Sequence[str]) -> InputError:
    missing = [label for label in labels if Vocabulary(list(family)).by_name(label) is None]
    return InputError(
        f"{table.name} has no column of scores for {listed(missing)}. {table.describe_columns()} "
        "Name each class's column <label>, p_<label> or logit_<label>, or list them with --score-columns."
    )


def _holds_vectors(table: Table, column: str) -> bool:
    return share(table.sample(column)[:20], lambda cell: as_vector(cell) is not None) > 0.5


def _affixes(column: str) -> Iterator[tuple[str, str]]:
    """Each way to read a name as words for a score, and a class: p_cat, cat_logit, P(cat), logit0."""
    parts = list(_WORD.finditer(column))
    said = [fold(part[0]) for part in parts]
    for count in range(1, len(parts)):
        for affix, mark, name in (
            (said[:count], "{}_", column[parts[count - 1].end() :]),
            (said[-count:], "_{}", column[: parts[-count].start()]),
        ):
            if set(affix) <= _SCORE_WORDS | _FILLERS and set(affix) & _SCORE_WORDS:
                name = re.sub(r"^[(\[](.*)[)\]]$|^[_ .:-](.+)$|^(.+)[_ .-]$", r"\1\2\3", name)
                yield mark.format("_".join(affix)), name


def _is_summary(name: str) -> bool:
    """Whether the name is that of something worked out from the scores, or kept beside them."""
    said = words(name)
    return said <= _SUMMARIES | _SCORE_WORDS | _FILLERS | {"sample", "ms"} and len(name) > 1


@dataclass(frozen=True)
class _Search:
    """Looks among the columns in `only`, or among all that have no other role."""

    table: Table
    columns: Columns
    kind: ScoreKind
    only: Sequence[str] = ()

    @cached_property
    def free(self) -> list[str]:
        names = free_columns(self.table, self.columns)
        return [n for n in names if fold(n) not in LABEL_NAMES | {"text"} and not is_saved_index(n)]

    @cached_property
    def numeric(self) -> list[str]:
        if self.only:
            return list(self.only)
        table = self.table
        has_label = self.columns.label is not None or any(fold(name) in LABEL_NAMES for name in table.names)

        def is_bookkeeping(name: str) -> bool:
            """A class may be called "id" or "target", but its scores are not all whole numbers."""
            scored = words(name) & (KIND_WORDS["logits"] | KIND_WORDS["probs"])
            named = (
                is_id_name(name) or words(name) & PREDICTION_WORDS or (is_label_name(name) and not has_label)
            )
            return bool(not scored and (named or is_counter(table, name))) and is_whole(table, name)

        numeric = [name for name in self.free if is_numeric(table, name)]
        kept = [name for name in numeric if not is_bookkeeping(name)]
        return kept or [name for name in numeric if words(name) & PREDICTION_WORDS]

    @cached_property
    def families(self) -> list[tuple[int, Family]]:
        """With their ranks, best first. All the numeric columns under their full names are a family too."""
        found: dict[str, Family] = {"": {name: name for name in self.numeric}}
        for column in self.numeric:
            for affix, name in _affixes(column):
                found.setdefault(affix, {})[name] = column
        order = sorted(found, key=lambda affix: (self._rank(affix), -len(found[affix]), -len(affix)))
        return [(self._rank(affix), found[affix]) for affix in order]

    def _rank(self, name: str) -> int:
        """0 for the stated kind of score, 1 for a score of any kind, 2 for no such word, 3 for the other kind."""
        said = words(name)
        kinds = {kind for kind, own in KIND_WORDS.items() if said & own}
        kinds = {"logits"} if kinds and "log" in said else kinds
        return (0 if self.kind in kinds else 3) if kinds else 1 if said & _SCORE_WORDS else 2

    @cached_property
    def label(self) -> str | None:
        """The column that seems to hold the labels. It is chosen for good once the classes are known."""
        table, known = self.table, Vocabulary([name for _, family in self.families for name in family])
        plain = [name for name in table.names if fold(name) in LABEL_NAMES]
        others = [n for n in self.free if n not in self.numeric and not words(n) & _SCORE_WORDS]
        spelled = [
            name
            for name in plain or others
            if not is_numeric(table, name)
            and share(table.sample(name), lambda cell: known.by_name(as_text(cell)) is not None) > 0.5
        ]
        likely = sorted(filter(is_label_name, others), key=lambda name: not words(name) & {"true", "y"})
        return self.columns.label or next(iter(spelled + plain + likely), None)

    def _tokens(self, family: Family) -> set[str]:
        rows = [] if self.label is None else read_tokens(self.table, self.label, Vocabulary(list(family)))
        return {token for row in set(rows) for token in row or ()}

    def _values(self, family: Family) -> np.ndarray:
        """Some rows, with NaN for what is censored or no number."""
        cells = [self.table.sample(column) for column in family.values()]
        numbers = [[as_number(as_text(cell).replace(",", ".")) for cell in column] for column in cells]
        values = np.array(numbers, dtype=np.float64).T
        return np.where(np.abs(values) < np.inf, np.where(values == CENSORED, np.nan, values), np.nan)

    def named(self) -> Family:
        """All the columns, without the start or end that they share."""
        whole = [family for _, family in self.families if len(family) == len(self.numeric)]
        tokens = self._tokens(whole[0])
        return max(whole, key=lambda family: len(_named_by(family, tokens)))

    def unnamed(self) -> Family:
        """With no header, the one column of whole numbers holds the labels."""
        found = [
            name for name in self.free if is_numeric(self.table, name) or _holds_vectors(self.table, name)
        ]
        whole = [name for name in found if is_numeric(self.table, name) and is_whole(self.table, name)]
        if self.kind == "probs":  # A class may have a probability of 0 throughout.
            whole = [name for name in whole if self._values({name: name}).any()]
        if len(whole) == len(found) or len(whole) > 1:
            raise InputError(
                f"{self.table.name} has no header, and its scores cannot be told from its labels. "
                "Add a header, or give their positions with --score-columns and --label-column."
            )
        return {name: name for name in found if name not in whole}

    def vectors(self) -> Family:
        """A column that holds a list of scores in each cell."""
        others = [name for name in self.free if name not in self.numeric]
        found = [
            n for n in others if (self._rank(n) != 2 or not self.numeric) and _holds_vectors(self.table, n)
        ]
        return {name: name for name in self._best(found)}

    def lone(self, worst: int) -> Family:
        """The one column of a binary task or a regression, if its rank is no worse than this."""
        found = [name for name in self.numeric if name != self.label]
        if len(found) > 1:
            found = [name for name in found if self._rank(name) != 2 and not words(name) & _SUMMARIES]
        if len(found) > 1 and self.kind == "probs":
            found = [name for name in found if in_unit(self._values({name: name}))[0]]
        for column in self._best([name for name in found if self._rank(name) <= worst]):
            self._check_lone(column)
            return {min((name for _, name in _affixes(column)), key=len, default=column): column}
        return {}

    def _best(self, found: Sequence[str]) -> list[str]:
        """The best named, if any. A name such as y_score beats one such as credit_score."""
        ranks = {name: (self._rank(name), not words(name) <= _SCORE_WORDS | _FILLERS) for name in found}
        best = [name for name in found if ranks[name] == min(ranks.values())]
        if len(best) > 1:
            raise InputError(f"{self.table.name}: the scores could be in any of {listed(best)}. {_SETTLE}")
        return best

    @cached_property
    def _answers(self) -> list[str]:
        """Columns that hold the model's choice between two classes."""
        found = [n for n in self.free if n not in self.numeric and words(n) & PREDICTION_WORDS]
        return [name for name in found if len(set(map(as_text, self.table.sample(name)))) == 2]

    def answered(self, column: str) -> tuple[str, ...]:
        """The labels' two names, negative first, if the model's answers show which has the high scores."""
        for name in self._answers:
            answers = np.array([as_text(cell).strip() for cell in self.table.sample(name)])
            values, pair = self._values({column: column})[:, 0], sorted(set(answers.tolist()))
            if all(as_flag(answer) is None for answer in pair) and self._tokens({}) <= set(pair):
                for low, high in (pair, pair[::-1]):
                    if values[answers == low].max() <= values[answers == high].min():
                        return low, high
        return ()

    def _check_lone(self, column: str) -> None:
        others = [name for name in self.numeric if name != column and not is_whole(self.table, name)]
        if self.kind == "logits" and fold(column) == "score" and len(others) == 2:
            raise InputError(
                f"{self.table.name}: the scores could be in {column!r}, or in {listed(others)}. {_SETTLE}"
            )
        varied = self._answers
        values = self._values({column: column})
        if self.kind == "probs" and varied and len(values) >= 20 and (values >= 0.5).all():
            raise InputError(
                f"{self.table.name}: {column!r} is never below 0.5, so it seems to be the probability of whichever "
                f"class is in {varied[0]!r}. Give that of one class, or say that it is with --score-columns."
            )

    def classes(self, names: Sequence[str] | None) -> Family:
        """The family that the labels name, or else the best named one that has a column for each of them."""
        if found := self.vectors() if self.table.header else self.unnamed():
            return found
        tokens = self._tokens(self.families[0][1])
        verbal = [token for token in tokens if as_number(token) is None and fold(token) not in TRUTH]
        for _, family in self.families:
            if names and len(names) > 1 and (matched := _matched(family, names)):
                return {name: column for name, column in family.items() if column in matched}
        if verbal and not names:
            family = max((f for _, f in self.families), key=lambda f: len(_named_by(f, self._tokens(f))))
            named = _named_by(family, self._tokens(family))
            if len(named) > 1 or (named and len(tokens) == 1):
                return self._narrowed(family, named, len(named))
        measured = any(not (as_number(token) or 0.0).is_integer() for token in tokens)
        needed = len(names) if names else 1 if measured else len(tokens)
        reach = max((as_index(token) or 0 for token in tokens), default=0) + ("0" in tokens)
        plain = any(self._rank(n) < 2 and {"y"} < words(n) <= _SCORE_WORDS | _FILLERS for n in self.numeric)
        for rank, family in self.families:
            family = _without_summaries({n: c for n, c in family.items() if c != self.label}, (), needed)
            sums = self.kind == "probs" and summing_to_one(self._values(family), [])
            may_be_one = needed <= 2 or (rank == 2 and len(family) < needed)
            if rank and may_be_one and not sums and (lone := self.lone(max(rank - 1, plain))):
                return lone
            if len(family) > 1 and (rank == 2 or len(family) >= max(min(needed, 3), needed / 2)):
                named = _named_by(family, tokens)
                return self._narrowed(family, named if len(named) == len(tokens) else [], max(needed, reach))
        if lone := self.lone(3):
            return lone
        raise InputError(
            f"No columns of scores were found in {self.table.name}. {self.table.describe_columns()} {_SETTLE}"
        )

    def _narrowed(self, family: Family, named: Sequence[str], needed: int) -> Family:
        """Without what is no class. A class that no label names is kept, since val may only lack it."""
        family = _without_summaries(family, named, needed)
        if len(family) <= max(needed, 2):
            return family
        names, values = list(family), self._values(family)
        stems = [re.sub(r"\d+$", "#", name) for name in names]  # Numbered classes go together.
        series = {"#", *(stem for name, stem in zip(names, stems, strict=True) if name in named)}
        sure = np.isin(stems, list(series)) | (len(set(stems)) == 1)
        if self.kind == "probs":
            kept = summing_to_one(values, np.flatnonzero(sure).tolist()) or np.flatnonzero(
                sure | in_unit(values)
            )
            return {names[i]: family[names[i]] for i in kept} or family
        if any(name != column for name, column in family.items()):
            return family
        stray, doubtful = unlike_logits(values, sure, needed)
        if doubtful.any():
            raise InputError(
                f"{self.table.name}: the labels do not show whether these columns are classes: "
                f"{listed([names[i] for i in np.flatnonzero(doubtful)])}. {_SETTLE}"
            )
        return {name: family[name] for name, left_out in zip(names, stray, strict=True) if not left_out}


def _without_summaries(family: Family, named: Sequence[str], needed: int) -> Family:
    """A class may be called "top" or "weight", and is one if three or more labels need it."""
    kept = {name: column for name, column in family.items() if name in named or not _is_summary(name)}
    return family if len(kept) < needed == len(family) > 2 else kept


def _named_by(family: Family, tokens: set[str]) -> list[str]:
    vocabulary = Vocabulary(list(family))
    return [vocabulary.labels[i] for i in {vocabulary.by_name(token) for token in tokens} if i is not None]
