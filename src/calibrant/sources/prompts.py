"""The user's prompt and labels, for every source that asks a model in words."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from calibrant.core.errors import InputError
from calibrant.core.records import Record
from calibrant.core.task import Task
from calibrant.data import Columns, LabelMap, Rows, Table, read_label_names, read_rows
from calibrant.data.cells import as_text, fold, listed
from calibrant.data.formats.objects import load_json
from calibrant.data.formats.opening import TextFile
from calibrant.data.targets.discover import discover_task
from calibrant.models import TextInputs
from calibrant.sources.base import Given, Source
from calibrant.sources.rows import Labels, Opened, Split

NO_YES = ("no", "yes")
_FIELD = re.compile(r"\{\{([\w#][\w .#-]*)\}\}|\{([\w#][\w .#-]*)\}")
_SHOWN = 300
_OWN = ("label", "labels", "description")
_FLAGS = (("0", "1"), ("no", "yes"), ("false", "true"), ("n", "y"))


class Piece(NamedTuple):
    """A stretch of a prompt. One that came from a row's `column` is never more than text."""

    text: str
    column: str | None = None


@dataclass(frozen=True)
class Cells(TextInputs):
    """`texts` is each row's main text, and `columns` holds all that the prompt names."""

    columns: Mapping[str, list[str]] = field(default_factory=dict)

    def row(self, index: int) -> dict[str, str]:
        return {name: cells[index] for name, cells in self.columns.items()}

    def take(self, rows: Sequence[int]) -> "Cells":
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return Cells(**vars(super().take(rows)), columns=columns)

    def ids(self) -> list[str]:
        if len(self.columns) == 1:
            return super().ids()
        return [_hash(row)[:32] for row in zip(*self.columns.values(), strict=True)]

    def digest(self) -> str:
        return _hash(dict(self.columns))


@dataclass(frozen=True)
class Prompt(Record, tag="prompt"):
    """A template, and the task's labels with a description or "" for each.

    `{text}` is the text column, and any other name is a column's. `{labels}` lists the labels. With `{label}` or
    `{description}` it is a yes-or-no question, asked of each of the task's columns. `{{name}}` is a literal `{name}`.
    """

    template: str
    labels: tuple[str, ...]
    descriptions: tuple[str, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for name in _fields(self.template) if name not in _OWN)

    @property
    def asks_each(self) -> bool:
        return bool({"label", "description"} & set(_fields(self.template)))

    def questions(self, task: Task) -> list[int | None]:
        """The `label` of `pieces` for each question that a row takes."""
        if not self.asks_each:
            return [None]
        return [1] if task.kind == "binary" else list(range(len(self.labels)))

    @property
    def answers(self) -> tuple[str, ...]:
        """What the model may reply to one question."""
        return NO_YES if self.asks_each or _are_flags(self.labels) else tuple(map(_spoken, self.labels))

    def pieces(self, row: Mapping[str, str], label: int | None = None) -> list[Piece]:
        """The user's words and the row's cells by turns, starting and ending with the user's."""
        own = {"labels": self._listing()}
        if label is not None:
            name, description = _spoken(self.labels[label]), self.descriptions[label]
            bare = not description or "description" in _fields(self.template)
            own |= {"label": name if bare else f"{name} ({description})", "description": description or name}
        pieces, words, end = [], "", 0
        for match in _FIELD.finditer(self.template):
            words, end = words + self.template[end : match.start()], match.end()
            if match[1] is not None or match[2] in own:
                words += own[match[2]] if match[1] is None else f"{{{match[1]}}}"
            else:
                pieces += [Piece(words), Piece(row[match[2]], match[2])]
                words = ""
        return [*pieces, Piece(words + self.template[end:])]

    def fill(self, row: Mapping[str, str], label: int | None = None) -> str:
        return "".join(piece.text for piece in self.pieces(row, label))

    def shown(self) -> str:
        """On one line, for a note."""
        text = repr(self.template.replace("{labels}", self._listing()))
        return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}"

    def named_in(self, table: Table) -> list[str]:
        """The table's columns that it names, besides the text."""
        return [found for key in self.columns if key != "text" and (found := table.find(key))]

    def _listing(self) -> str:
        names = NO_YES if _are_flags(self.labels) else tuple(map(_spoken, self.labels))
        if not any(self.descriptions):
            return ", ".join(names)
        about = zip(names, self.descriptions, strict=True)
        return "".join(f"\n- {name}: {text}" if text else f"\n- {name}" for name, text in about)

    def read(
        self,
        source: Source,
        opened: Opened,
        name: str,
        labels: Labels,
        columns: Columns,
        label_map: LabelMap | None = None,
    ) -> Split:
        """All of `Source.read`. The split's inputs are `Cells`."""
        table, prefer = _table(opened), source.columns
        roles = {"text": columns.text, "text_pair": columns.text_pair}
        named = {key: table.require(key, "--prompt") for key in self.columns if key not in roles}
        if "text" not in self.columns:
            if not named:
                raise InputError("The prompt has {text_pair} but no {text}. Add it.")
            longest = max(named.values(), key=lambda key: sum(len(as_text(c)) for c in table.sample(key)))
            columns = replace(columns, text=longest)

        def rows_of(chosen: Columns, labels: Labels) -> Rows:
            return read_rows(table, source.task, chosen, labels=labels, label_map=label_map, prefer=prefer)

        rows = rows_of(columns, labels)
        if "text_pair" not in self.columns and rows.pairs is not None:
            prefer = None
            rows = rows_of(replace(columns, text=rows.columns.text, text_pair=None), labels)
        if rows.columns.label in named.values():
            raise InputError(
                f"The prompt names {rows.columns.label!r}, the column of labels in {table.name}, and so gives the "
                "answer away. Take it out, or name another column with --label-column."
            )
        cells: dict[str, Any] = {"text": rows.texts, "text_pair": rows.pairs}
        if "text_pair" in self.columns and rows.pairs is None:
            raise InputError("The prompt has {text_pair}. Name that column with --text-pair-column.")
        prefer = None
        cells |= {key: rows_of(Columns(text=column), "none").texts for key, column in named.items()}
        assert rows.texts is not None
        return Split(name, rows, Cells(rows.texts, rows.pairs, {key: cells[key] for key in self.columns}))

    def sample(self) -> Split:
        """All of `Source.sample`."""
        texts = ["This is a short text.", "And this one is a little longer, so that one is padded."]
        return Split("input", Rows(), Cells(texts, None, dict.fromkeys(self.columns, texts)))


def read_labels(given: Any) -> dict[str, str]:
    """Each label's description, or "". A line or an item may be `name: description`."""
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        if not _is_file(given) and not _looks_like_a_path(given):
            given = str(given).split(",")
        elif (lines := [line for line in TextFile.at(path).lines() if line.strip()]) and (
            path.suffix.lower() == ".json" or re.match(r'\s*[\[{]\s*["\d]', "".join(lines))
        ):
            given = load_json(path)
        else:
            given = lines
    if isinstance(given, Mapping):
        pairs = [[name, "" if text is None else as_text(text)] for name, text in given.items()]
    else:
        pairs = [re.split(r":\s|\t", item, maxsplit=1) for item in read_label_names(given)]
    names = read_label_names([pair[0] for pair in pairs])
    return {name: "".join(pair[1:]).strip() for name, pair in zip(names, pairs, strict=True)}


def read_template(given: str | os.PathLike[str] | None) -> str | None:
    if given is None:
        return None
    if _is_file(given) or _looks_like_a_path(given):
        given = "\n".join(line.rstrip("\r\n") for line in TextFile.at(Path(given).expanduser()).lines())
    if not (template := str(given).strip()):
        raise InputError("The prompt is empty. Write one, or leave --prompt out.")
    return template


def open_tables(given: Given, kind: type[Source]) -> dict[str, Table]:
    """`given.opened`, for labels that may have descriptions."""
    names = None if given.reading.labels is None else list(read_labels(given.reading.labels))
    opened = replace(given, reading=replace(given.reading, labels=names)).opened(kind)
    return {name: _table(table) for name, table in opened.items()}


def read_task(given: Given, kind: type[Source]) -> tuple[Task, tuple[str, ...]]:
    """From `--labels` and val, with a description for each label."""
    val = open_tables(given, kind)["val"]
    about = {} if given.reading.labels is None else read_labels(given.reading.labels)
    names = tuple(about) if len(about) != 1 else (f"not {next(iter(about))}", *about)
    task = discover_task(val, given.reading.columns, names=names or None, declared=given.declared)
    if task.kind == "regression":
        raise InputError(
            f"A prompted model chooses among labels, but {val.name} holds numbers. Give --labels."
        )
    return task, tuple(about.get(label, "") for label in task.labels)


def read_prompt(given: Given, kind: type[Source]) -> tuple[Task, Prompt]:
    """The task, and the user's prompt for a language model with whatever it leaves out."""
    template = read_template(given.prompting.prompt)
    task, descriptions = read_task(given, kind)
    lone = given.reading.labels is not None and len(read_labels(given.reading.labels)) == 1
    val = open_tables(given, kind)["val"]
    text = "{text}"
    if template is None or not Prompt(template, (), ()).columns:
        if read_rows(val, task, given.reading.columns, labels="required").pairs is not None:
            text += "\n{text_pair}"
        template = template and f"{template}\n\n{text}"
    if template is None:
        template = _default(task, descriptions, text, lone)
    prompt = Prompt(template, task.labels, descriptions)
    if task.kind == "multilabel" and not prompt.asks_each:
        ending = "\n\nDoes this label apply: {label}? Answer yes or no."
        prompt = replace(prompt, template=template + ending)
    elif lone and not prompt.asks_each:  # The prompt is the yes-or-no question itself.
        prompt = Prompt(template, NO_YES, descriptions)
    unsaid = any(not re.search(rf"(?<!\w){re.escape(word)}(?!\w)", template, re.I) for word in prompt.answers)
    if not prompt.asks_each and "labels" not in _fields(template) and (unsaid or any(descriptions)):
        prompt = replace(prompt, template="Answer with one of these labels: {labels}\n\n" + template)
    return task, prompt


def _default(task: Task, descriptions: Sequence[str], text: str, lone: bool) -> str:
    if task.kind == "multilabel" or lone:
        return f"Read the text, and answer yes or no.\n\nText: {text}\n\nDoes this label apply: {{label}}?"
    if (all(label.isdigit() for label in task.labels) or _are_flags(task.labels)) and not any(descriptions):
        raise InputError(
            f"The labels {listed(task.labels, 3)} do not tell the model what to look for. Ask it with "
            "--prompt, or name them with --labels."
        )
    return (
        f"Classify the text. Answer with one of these labels: {{labels}}\n\nText: {text}\n\nWhich label fits?"
    )


def _fields(template: str) -> list[str]:
    return list(dict.fromkeys(match[2] for match in _FIELD.finditer(template) if match[2] is not None))


def _are_flags(labels: Sequence[str]) -> bool:
    return tuple(map(fold, labels)) in _FLAGS


def _spoken(label: str) -> str:
    return label.replace("_", " ").strip() or label


def _is_file(given: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.expanduser(given))  # noqa: PTH111, PTH113, as Path.is_file raises on a long name


def _looks_like_a_path(given: str | os.PathLike[str]) -> bool:
    return not isinstance(given, str) or re.fullmatch(r"[^\s{},]+\.[a-zA-Z]{2,5}", given) is not None


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _table(opened: Opened) -> Table:
    if not isinstance(opened, Table):
        raise InputError(f"The {opened.name} split is tensors, but a prompt needs a table of texts.")
    return opened
