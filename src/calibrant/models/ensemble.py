"""A model with the other members of its ensemble, which may be adapters on the same base."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from calibrant.models.adapters.files import AdapterFiles, is_adapter_folder, merged_adapter
from calibrant.models.loading import hub
from calibrant.models.loading.provenance import MEMBERS, Seen, read_seen
from calibrant.models.model import Model
from calibrant.models.opening import open_model


def open_ensemble(
    model: Any, adapter: Any, members: Sequence[Any], layers: Sequence[str] | None, options: Mapping[str, Any]
) -> tuple[Model, ...]:
    """`options` are those of `open_model`. A member that is an adapter goes on the model's base.

    If that base is a PeftModel in memory, or has an adapter merged in, the member's own config names its base.
    """
    main = open_model(model, adapter=adapter, layers=layers, **options)
    base = main.source or model
    is_bare = merged_adapter(base) is None and (main.source is not None or not hasattr(model, "peft_config"))
    opened, options = [main], {**options, "revision": None}
    for member in map(hub.located, members):
        if is_bare and is_adapter_folder(member):
            opened.append(open_model(base, adapter=member, **options))
        else:
            opened.append(open_model(member, **options))
        opened[-1].share_base(main)
    return tuple(opened)


def other_members(source: Any) -> list[Any]:
    """The finished members after the first, of an ensemble that `finetune` wrote to this folder or repository."""
    found: list[Any] = []
    while isinstance(source, str) and hub.holds(
        member := hub.inside(source, f"{MEMBERS}/{len(found) + 2}"), "config.json"
    ):
        found.append(member)
    return found


def rows_seen(models: Sequence[Model]) -> Seen:
    """The rows that `finetune` used for these models and their adapters."""
    places = [model.source for model in models]
    places += [files.run or files.source for _, files in _adapter_files(models)]
    return reduce(or_, map(read_seen, places), Seen())


def adapter_warnings(models: Sequence[Model]) -> list[str]:
    return [warning for model, files in _adapter_files(models) for warning in _doubts(model, files)]


def _doubts(model: Any, files: AdapterFiles) -> Iterator[str]:
    """An adapter fits any model of its base's shape, so only its config can give a mistake away."""
    if model.source is not None and model.source != files.run:
        revision, source = files.base_revision, model.source
        other = Path(files.base_name).name.lower() not in source.lower()
        moved = isinstance(source, hub.Repository) and revision not in (None, source.revision, source.commit)
        if other or moved:
            base = files.base_name + ("" if revision is None else f" at the revision {revision}")
            yield (
                f"The adapter {files.source} was trained on {base}, but is used on {model.name}. "
                "Check that these are the same model."
            )
    known = vars(model.adapter.wrapper.active_peft_config)
    if ignored := [name for name, value in files.config.items() if value and name not in known]:
        yield (
            f"The adapter {files.source} sets {', '.join(ignored)}, which this version of PEFT ignores, so its "
            "outputs may be wrong. Upgrade PEFT."
        )


def _adapter_files(models: Sequence[Model]) -> list[tuple[Model, AdapterFiles]]:
    return [
        (model, AdapterFiles.read(model.adapter.source))
        for model in models
        if model.adapter is not None and model.adapter.folder is not None
    ]
