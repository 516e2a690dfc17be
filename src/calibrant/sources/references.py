"""Tie a saved predictor to the weights that it was fitted on."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from calibrant.core.errors import InputError
from calibrant.core.records import Record
from calibrant.data.cells import counted
from calibrant.models import Model, hub
from calibrant.models.adapter import Adapter
from calibrant.models.adapter_files import is_adapter_folder, merged_adapter
from calibrant.storage.folders import OutputFolder
from calibrant.storage.package import ModelReference
from calibrant.storage.records import INDEX, write_record


class Weights(Protocol):
    """What any kind of opened model offers."""

    name: str
    source: str | None
    dtype: str | None
    max_length: int | None
    fingerprint: str
    tokenizer_fingerprint: str | None

    def save(self, folder: Path) -> None: ...


W = TypeVar("W", bound=Weights)


def reference_to(model: Weights) -> ModelReference:
    reference = ModelReference(
        model.name,
        model.source and str(model.source),
        False,
        model.fingerprint,
        model.tokenizer_fingerprint,
        model.max_length,
        revision=hub.commit_of(model.source),
        dtype=model.dtype,
        edition=getattr(model, "edition", 1),
    )
    if (adapter := _adapter_of(model)) is None:
        return reference
    return replace(
        reference,
        adapter=adapter.source and str(adapter.source),
        adapter_fingerprint=adapter.fingerprints[1],
        adapter_revision=hub.commit_of(adapter.source),
    )


def _adapter_of(model: Weights) -> Adapter | None:
    return getattr(model, "adapter", None)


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
    bases: dict[object, str] = {}
    with output.replace() as staging:
        for index, model in enumerate(models):
            name, reference = f"member-{index}" if index else "model", reference_to(model)
            places = (Path(place) for place in (model.source, reference.adapter) if place is not None)
            if include_model or any(map(output.owns, places)):
                base = name
                if (adapter := _adapter_of(model)) is not None:  # Adapters on one base share its folder.
                    base = bases.setdefault((adapter.fingerprints[0], model.tokenizer_fingerprint), name)
                    adapter.save(staging / f"{name}-adapter")
                    reference = replace(reference, adapter=f"{name}-adapter", adapter_revision=None)
                if base == name:
                    model.save(staging / name)
                reference = replace(
                    reference, name=Path(model.name).name, source=base, included=True, revision=None
                )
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
            f"{folder} was fitted with {counted(max(len(references) - 1, 0), 'member')}, not {len(members)}. "
            "--member only says where they have moved: give them all, or none."
        )
    given = [model, *(members or [None] * len(references))]
    opened = []
    for index, (reference, source) in enumerate(zip(references, given, strict=False)):
        flag = "--member" if index else "--model"
        one = opener(locate(reference, folder, flag) if source is None else hub.located(source), reference)
        if isinstance(one, Model):
            one.follow_edition(reference.edition)
        if reference.adapter_fingerprint not in (None, reference_to(one).adapter_fingerprint):
            raise InputError(
                f"{one.name} does not have the adapter that the predictor {folder} was fitted with "
                f"({reference.adapter or 'in memory'}). Pass it with {flag if index else '--adapter'}, or fit again."
            )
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


def locate(reference: ModelReference, folder: Path, flag: str) -> str:
    if reference.source is None:
        raise InputError(
            f"{folder} was fitted on a {reference.name} in memory. Pass it again: calibrant.load(path, model=...)."
        )
    if reference.revision is not None:
        return hub.repository(reference.source, reference.revision)
    place = folder / reference.source if reference.included else Path(reference.source)
    if place.is_absolute() and not place.is_dir():
        raise InputError(f"The predictor's model is no longer at {place}. Say where it is now with {flag}.")
    return hub.locate(place) if reference.included else hub.locate(reference.source)


def with_adapter(
    reference: ModelReference, folder: Path, given: Any, adapter: Any, flag: str
) -> tuple[Any, Any]:
    """The model to open and its adapter. `given` is the base, or brings an adapter, as a folder or a PeftModel."""
    if is_adapter_folder(given) and adapter is None:
        try:
            return locate(reference, folder, "--model"), given
        except InputError:  # The adapter's own config may know where the base is.
            return given, None
    if adapter is not None or hasattr(given, "peft_config"):
        return given, adapter
    if reference.adapter is None:
        raise InputError(
            f"{folder} was fitted with an adapter in memory. Pass the PeftModel as model=, or its folder as adapter=."
        )
    if reference.adapter_revision is not None:
        return given, hub.repository(reference.adapter, reference.adapter_revision)
    place = folder / reference.adapter if reference.included else Path(reference.adapter)
    if not place.is_absolute() or place.is_dir():
        return given, str(place) if reference.included else reference.adapter
    if (own := merged_adapter(given)) is None:
        raise InputError(f"The predictor's adapter is no longer at {place}. Say where it is now with {flag}.")
    return given, own


def following(references: Sequence[ModelReference], model: Any) -> list[ModelReference]:
    """Members that are adapters on the model's base have moved with it, if `model` says where it is now."""
    if not isinstance(model, str | os.PathLike) or is_adapter_folder(model):
        return list(references)
    return [
        replace(reference, source=os.fspath(model), revision=None)
        if index and reference.adapter and reference.source == references[0].source and not reference.included
        else reference
        for index, reference in enumerate(references)
    ]
