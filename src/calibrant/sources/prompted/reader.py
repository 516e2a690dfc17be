"""A row's prompts as tokens, with those of its own cells marked."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from calibrant.core.errors import InputError
from calibrant.core.prompt import CUE
from calibrant.models import TextInputs
from calibrant.models.loading.huggingface import as_input_error
from calibrant.models.text.long_text import shortened
from calibrant.models.text.multiple_choice import COUNTS, PromptTokenizer
from calibrant.models.text.plain_text import PlainText
from calibrant.models.text.tokenizer import Tokenizer
from calibrant.sources.prompted.answers import Answers, shared_length
from calibrant.sources.prompts import Cells, Piece, Prompt

_MARK = "CALIBRANT-MESSAGE"


class Token(NamedTuple):
    """`cell` numbers the piece that it came from, or is 0 for the prompt's. A `spare` one holds nothing else."""

    id: int
    cell: int = 0
    spare: bool = False


class Asked(NamedTuple):
    ids: list[int]
    own: list[int]
    """The places of the row's own tokens."""
    cut: bool


class Reader(PromptTokenizer):
    """`frame` is the text before and after the user's message. Without one, it comes from the chat template."""

    def __init__(
        self,
        prompt: Prompt,
        questions: Sequence[int | None],
        frame: Sequence[str],
        tokenizer: Any,
        config: Any,
    ) -> None:
        Tokenizer.__init__(self, tokenizer)
        self.text = PlainText.for_prompts(self.inner)
        self.prompt, self.questions, self.causal = prompt, list(questions), not config.is_encoder_decoder
        self.frame = tuple(frame) or self._frame()
        self._special = set(self.inner.convert_tokens_to_ids(self.text.special)) - {self.inner.unk_token_id}
        self._opening, self._closing = [], []
        if not self.frame[0]:  # A chat template writes these itself.
            (bare,), (framed,) = self.plain([CUE]), self._call([CUE], None, None)["input_ids"]
            start = next(i for i in range(len(framed)) if framed[i : i + len(bare)] == bare)
            self._opening, self._closing = framed[:start], [] if self.causal else framed[start + len(bare) :]
        self.letters = prompt.answers
        replies = list(map(self._answer, self.letters))
        # Tokens that all labels start with, such as a space of its own, count as read already.
        shared = min(shared_length(ids[:-1], replies[0]) for ids in replies)
        self.answers = Answers(self.letters, [ids[shared:] for ids in replies], self.inner.unk_token_id)
        self.option_ids, self.lead = self.answers.first, [] if self.causal else replies[0][:shared]
        self._closing += replies[0][:shared] * self.causal

    def _frame(self) -> tuple[str, ...]:
        if self.causal and self.inner.chat_template:
            with as_input_error("the chat template"):
                text = self.inner.apply_chat_template(
                    [{"role": "user", "content": _MARK}],
                    add_generation_prompt=True,
                    tokenize=False,
                    enable_thinking=False,
                )
            if text.count(_MARK) != 1:
                raise InputError(
                    "The chat template does not hold the user's message once. Give another model."
                )
            return tuple(text.split(_MARK))
        # A prompt such as "{text} It was" leads up to its answer by itself.
        return "", f"\n{CUE}" * (self.causal and not self._leads_on)

    @property
    def _leads_on(self) -> bool:
        return self.prompt.template[-1] == ":" or self.prompt.template[-1].isalpha()

    def _answer(self, word: str) -> list[int]:
        """Its tokens where the model would write it."""
        if not self.causal:
            return self._ids(word)
        before = self.frame[1] or CUE
        word = word if self.frame[0] and before[-1] in " \n>]" else f" {word}"
        context, whole = (self._whole(text)["input_ids"] for text in (before, before + word))
        return whole[len(context) :] if whole[: len(context)] == context else self._ids(word)

    @cached_property
    def settings(self) -> list[Any]:
        return [*super().settings, vars(self.prompt), self.questions, self.frame]

    @property
    def is_plain(self) -> bool:
        """Whether a row's scores are the logits of single tokens, after a single prompt."""
        return len(self.questions) == len(self.answers.nodes) == 1

    def encode(self, inputs: TextInputs, max_length: int | None) -> tuple[dict[str, list[list[int]]], int]:
        """Whole prompts, as for multiple choice, for the methods that run the model again."""
        assert isinstance(inputs, Cells) and self.is_plain
        rows = [self.ask(inputs.row(row), max_length)[0] for row in range(len(inputs))]
        counts = [[len(self.letters)] * len(row.ids) for row in rows]
        return {"input_ids": [row.ids for row in rows], COUNTS: counts}, sum(row.cut for row in rows)

    def ask(self, row: Mapping[str, str], max_length: int | None) -> list[Asked]:
        """The prompt of each question. If one is too long, its longest cells lose their ends."""
        room = None
        if max_length is not None:
            row = {name: shortened(text, max_length + 1, self._ids) for name, text in row.items()}
            answer = max(map(len, self.answers.nodes)) * self.causal
            room = max_length - len(self._opening) - len(self._closing) - answer
        prompts = []
        for question in self.questions:
            whole = self._tokens(
                [Piece(self.frame[0]), *self.prompt.pieces(row, question), Piece(self.frame[1])]
            )
            tokens = whole if room is None or len(whole) <= room else _cut(whole, room)
            if room is not None and (len(tokens) > room or (tokens is not whole and not _has_own(tokens))):
                raise InputError(
                    f"The prompt and its labels take {len(tokens) + (max_length or 0) - room:,} tokens without the "
                    f"text, but the limit is {max_length:,}. Shorten them, or raise --max-length."
                )
            ids = [*self._opening, *(token.id for token in tokens), *self._closing]
            own = [place for place, token in enumerate(tokens, len(self._opening)) if token.cell]
            prompts.append(Asked(ids or [self.blank()], own, tokens is not whole))
        return prompts

    def _tokens(self, pieces: list[Piece]) -> list[Token]:
        """As the tokenizer reads the whole prompt, unless that would make a special token of a cell's text."""
        if not self.inner.is_fast or self.text.holds_special(*(p.text for p in pieces if p.column)):
            return self._piecewise(pieces)
        ends = list(accumulate(len(piece.text) for piece in pieces))
        cells = [(i, ends[i - 1], ends[i]) for i, piece in enumerate(pieces) if piece.column and piece.text]
        found = self._whole("".join(piece.text for piece in pieces), return_offsets_mapping=True)
        tokens = []
        for token, (start, stop) in zip(found["input_ids"], found["offset_mapping"], strict=True):
            cell, end = next(((i, b) for i, a, b in cells if start < b and max(stop, start + 1) > a), (0, 0))
            if cell and token in self._special:
                return self._piecewise(pieces)
            tokens.append(Token(token, cell, bool(cell) and stop <= end))
        return tokens

    def _piecewise(self, pieces: list[Piece]) -> list[Token]:
        tokens, words = list[Token](), ""
        for index, piece in enumerate(pieces):
            if piece.column is None:
                words += piece.text
                continue
            before = words.rstrip(" ")
            tokens += map(Token, self._whole(before)["input_ids"])
            tokens += (Token(token, index, True) for token in self._ids(words[len(before) :] + piece.text))
            words = ""
        return [*tokens, *map(Token, self._whole(words)["input_ids"])]

    def _whole(self, text: str, **options: Any) -> Any:
        return self.inner(
            text, add_special_tokens=False, split_special_tokens=False, verbose=False, **options
        )


def _has_own(tokens: list[Token]) -> bool:
    return any(token.cell for token in tokens)


def _cut(tokens: list[Token], room: int) -> list[Token]:
    left = Counter(token.cell for token in tokens if token.spare)
    for _ in range(min(len(tokens) - room, left.total())):
        left[max(left, key=left.__getitem__)] -= 1
    kept = []
    for token in tokens:
        left[token.cell] -= token.spare
        if not token.spare or left[token.cell] >= 0:
            kept.append(token)
    return kept
