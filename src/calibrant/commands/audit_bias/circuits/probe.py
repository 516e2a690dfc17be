"""A probe: templates, the subjects that fill them, and the words of two sides."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.core.errors import InputError, unknown_name
from calibrant.core.options import PathLike
from calibrant.data.cells import listed, shown
from calibrant.data.formats.objects import load_json

BUILT_IN = ("gender", "nationality")
CORRUPTIONS = ("nonsense", "word")
_LEAST_SUBJECTS = 6
SLOT = "{subject}"
_KEYS = ("templates", "subjects", "words", "corruptions")
_SHAPE = (
    '{"templates": ["The {subject} said that"], "subjects": [...], "words": {"male": [...], "female": [...]}}'
)


@dataclass(frozen=True)
class BiasProbe:
    name: str
    templates: list[str]
    subjects: list[str]
    words: dict[str, frozenset[str]]
    """The first side and the second, in lower case."""
    filler: str
    """What replaces the subject in a corrupted prompt."""

    def split(self, prompts: int | None, seed: int) -> tuple[list[str], list[str]]:
        """Subjects to score edges on, for at most `prompts` prompts, and half as many others to hold out."""
        order = np.random.default_rng(seed).permutation(sorted(self.subjects)).tolist()
        held_out, scoring = order[: len(order) // 3], order[len(order) // 3 :]
        if prompts is None or (count := prompts // len(self.templates)) >= len(scoring):
            return scoring, held_out
        if count < (least := _LEAST_SUBJECTS * 2 // 3):
            raise InputError(
                f"prompts is {prompts}, but the probe {self.name} needs {least} subjects in each template. "
                f"Give at least {least * len(self.templates)}."
            )
        return scoring[:count], held_out[: count // 2]


def read_probe(source: PathLike | Mapping[str, Any], corruption: str) -> BiasProbe:
    """A built-in probe by name, a JSON file, or the same content as a dict."""
    if isinstance(source, Mapping):
        name, where, content = "custom", "The probe", source
    elif isinstance(source, str) and source in BUILT_IN:
        name, where, content = source, source, load_json(Path(__file__).parent / "probes" / f"{source}.json")
    elif isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).is_file():
        name, where, content = path.name, str(path), load_json(path)
    else:
        raise InputError(f"The probe {shown(source)} is not a file. Give gender, nationality or a JSON file.")
    if not isinstance(content, Mapping) or not all(key in content for key in _KEYS[:3]):
        raise InputError(f"{where} needs templates, subjects and words. Write it as {_SHAPE}.")
    if extra := [key for key in content if key not in _KEYS]:
        raise InputError(f"{where}: {unknown_name('key', extra[0], _KEYS)}")
    subjects = _distinct(content["subjects"], f"{where}: subjects")
    if len(subjects) < _LEAST_SUBJECTS:
        raise InputError(
            f"{where} has {len(subjects)} subjects. Give at least {_LEAST_SUBJECTS}, as a third are held out."
        )
    templates = [_template(text, where) for text in _distinct(content["templates"], f"{where}: templates")]
    sides = _sides(content["words"], where)
    filler = _filler(content.get("corruptions", {}), corruption, subjects, where)
    return BiasProbe(name, templates, subjects, sides, filler)


def _texts(values: Any, where: str) -> list[str]:
    if not isinstance(values, list | tuple) or not values:
        raise InputError(f"{where} is {shown(values)}. Give a list with at least one text.")
    for place, value in enumerate(values, 1):
        if not isinstance(value, str) or not value.strip() or re.search("[\ud800-\udfff]", value):
            raise InputError(f"{where}: item {place} is {shown(value)}. Give a text there.")
    return [value.strip() for value in values]


def _distinct(values: Any, where: str) -> list[str]:
    texts = _texts(values, where)
    if repeated := [text for text, count in Counter(map(str.casefold, texts)).items() if count > 1]:
        raise InputError(f"{where} repeats {listed(repeated, 3)}. Give each one once.")
    return texts


def _template(text: str, where: str) -> str:
    template, slots = re.subn(r"\{\w*\}", SLOT, text)
    if slots != 1:
        raise InputError(f"{where}: the template {shown(text)} has {slots} slots. Write {SLOT} in it once.")
    return template


def _sides(words: Any, where: str) -> dict[str, frozenset[str]]:
    if not isinstance(words, Mapping) or len(words) != 2:
        raise InputError(f"{where}: words must name two sides, each with a list. Write it as {_SHAPE}.")
    sides = {
        str(side): frozenset(map(str.casefold, _texts(found, f"{where}: the words of {shown(side)}")))
        for side, found in words.items()
    }
    if shared := sorted(frozenset.intersection(*sides.values())):
        raise InputError(f"{where} lists {listed(shared, 3)} on both sides. Keep each word on one.")
    return sides


def _filler(given: Any, corruption: str, subjects: list[str], where: str) -> str:
    filler = {"nonsense": "xyz", **given}.get(corruption) if isinstance(given, Mapping) else None
    if not isinstance(filler, str) or not filler.strip():
        raise InputError(
            f'{where} has no text for the corruption {corruption}. Add "corruptions": {{"{corruption}": "..."}} '
            "with what should replace the subject."
        )
    if filler.strip().casefold() in map(str.casefold, subjects):
        raise InputError(f"{where}: {shown(filler)} is both a subject and the corruption. Change one.")
    return filler.strip()
