"""What a saved predictor holds, and its folder."""

from dataclasses import dataclass, replace
from pathlib import Path

from calibrant.core.method import FittedMethod
from calibrant.core.options import PathLike
from calibrant.core.records import Record
from calibrant.decisions.policy import Policy
from calibrant.sources.base import Source
from calibrant.sources.references import adapter_of, reference_to
from calibrant.storage.folders import OutputFolder
from calibrant.storage.records import INDEX, write_record


@dataclass(frozen=True)
class Package(Record, tag="package"):
    """A source, a fitted method and rules. `baseline` is the model as it is, if it gives scores of its own."""

    source: Source
    method: str
    predictor: FittedMethod
    baseline: FittedMethod | None
    policy: Policy


def predictor_output(path: PathLike) -> OutputFolder:
    return OutputFolder(path, "predictor", [INDEX])


def save_package(path: PathLike, package: Package, include_model: bool) -> None:
    """A model that lives in this very folder stays included."""
    output, references = predictor_output(path), []
    bases: dict[object, str] = {}
    with output.replace() as staging:
        for index, model in enumerate(package.source.models):
            name, reference = f"member-{index}" if index else "model", reference_to(model)
            places = (Path(place) for place in (model.source, reference.adapter) if place is not None)
            if include_model or any(map(output.owns, places)):
                base = name
                if (adapter := adapter_of(model)) is not None:  # Adapters on one base share its folder.
                    base = bases.setdefault((adapter.fingerprints[0], model.tokenizer_fingerprint), name)
                    adapter.save(staging / f"{name}-adapter")
                    reference = replace(reference, adapter=f"{name}-adapter", adapter_revision=None)
                if base == name:
                    model.save(staging / name)
                reference = replace(
                    reference, name=Path(model.name).name, source=base, included=True, revision=None
                )
            references.append(reference)
        write_record(staging, replace(package, source=replace(package.source, references=tuple(references))))
