"""Tie a saved predictor to the weights that it was fitted on."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from calibrant.core.errors import InputError
from calibrant.core.records import Record
from calibrant.storage.folders import OutputFolder
from calibrant.storage.package import ModelReference
from calibrant.storage.records import INDEX, write_record


class Weights(Protocol):
    """What any kind of opened model offers."""

    name: str
    source: str | None
    max_length: int | None
    fingerprint: str
    tokenizer_fingerprint: str | None

    def save(self, folder: Path) -> None: ...


W = TypeVar("W", bound=Weights)


def reference_to(model: Weights) -> ModelReference:
    return ModelReference(
        model.name, model.source, False, model.fingerprint, model.tokenizer_fingerprint, model.max_length
    )


def predictor_output(path: str | os.PathLike[str]) -> OutputFolder:
    return OutputFolder(path, "predictor", [INDEX])


def save_with_models(
    path: str | os.PathLike[str],
    models: Sequence[Weights],
    include_model: bool,
    record_with: Callable[[tuple[ModelReference, ...]], Record],
) -> None:
    """Save the record that refers to `models`. A model that lives in this very folder stays included."""
    output, references = predictor_output(path), []
    with output.replace() as staging:
        for index, model in enumerate(models):
            name, reference = f"member-{index}" if index else "model", reference_to(model)
            if include_model or (model.source is not None and output.owns(Path(model.source))):
                model.save(staging / name)
                reference = replace(reference, name=Path(model.name).name, source=name, included=True)
            references.append(reference)
        write_record(staging, record_with(tuple(references)))


def reopen(
    references: Sequence[ModelReference],
    folder: Path,
    model: Any,
    members: Sequence[Any],
    opener: Callable[[Any, ModelReference], W],
) -> tuple[W, ...]:
    """Open each referenced model, or what the user gave in its place, and check that it is the same."""
    if model is not None and not references:
        raise InputError(f"{folder} was fitted on scores, so it takes no model. Leave the model out.")
    if members and len(members) != len(references) - 1:
        raise InputError(
            f"{folder} was fitted with {max(len(references) - 1, 0)} members, not {len(members)}."
        )
    given = [model, *(members or [None] * len(references))]
    opened = []
    for index, (reference, source) in enumerate(zip(references, given, strict=False)):
        flag = "--member" if index else "--model"
        one = opener(_locate(reference, folder, flag) if source is None else source, reference)
        for what, found, wanted in (
            ("weights", one.fingerprint, reference.fingerprint),
            (
                "tokenizer",
                one.tokenizer_fingerprint or reference.tokenizer_fingerprint,
                reference.tokenizer_fingerprint,
            ),
        ):
            if wanted is not None and found != wanted:
                raise InputError(
                    f"{one.name} does not have the {what} that the predictor {folder} was fitted on "
                    f"({reference.name}). Pass that model with {flag}, or fit again."
                )
        opened.append(one)
    return tuple(opened)


def _locate(reference: ModelReference, folder: Path, flag: str) -> str:
    if reference.source is None:
        raise InputError(
            f"{folder} was fitted on a {reference.name} in memory. Pass it again: calibrant.load(path, model=...)."
        )
    place = folder / reference.source if reference.included else Path(reference.source)
    if place.is_absolute() and not place.is_dir():
        raise InputError(f"The predictor's model is no longer at {place}. Say where it is now with {flag}.")
    return str(place) if reference.included else reference.source
