"""The ablation that an audit saves, and `apply_ablation`, which puts it on a model."""

import os
from pathlib import Path
from typing import Any

from calibrant.commands.audit_bias import page
from calibrant.commands.audit_bias.circuits.ablation import Ablation, Pinning
from calibrant.commands.audit_bias.circuits.decoder import Decoder
from calibrant.commands.audit_bias.reading import open_decoder
from calibrant.core.errors import InputError
from calibrant.core.options import PathLike
from calibrant.engine.results import Result, check_output
from calibrant.models.loading.weights import fingerprint
from calibrant.storage.folders import OutputFolder
from calibrant.storage.records import INDEX, read_record, write_record

_SUBFOLDER = "ablation"


class BiasResult(Result):
    """Also holds the ablation, which `apply_ablation` takes from it and `save` writes in `out/ablation`."""

    def __init__(self, results: dict[str, Any], ablation: Ablation) -> None:
        super().__init__(page, results)
        self._ablation = ablation

    def _save_subject(self, output: OutputFolder) -> None:
        with ablation_output(output.path).replace() as staging:
            write_record(staging, self._ablation)
            output.withdraw("results.json", "report.html")


def apply_ablation(
    ablation: PathLike | Result, model: Any, *, revision: str | None = None, device: str | None = None
) -> Any:
    """A copy of `model` that runs with the edges ablated, on any text and in `generate` too.

    `ablation` is the result of `audit_bias` or its output folder. `model` is a name, a folder or a loaded
    model, with the weights that were audited. It is left as it was, and the copy shares its weights.
    """
    record = ablation._ablation if isinstance(ablation, BiasResult) else _read_ablation(ablation)
    module, source, chosen = open_decoder(model, device, revision)
    if fingerprint(module) != record.fingerprint:
        raise InputError(
            f"The ablation was made for other weights than those of {source or 'this model'}. Give the model "
            "that was audited, in the precision that it had, or audit this one."
        )
    decoder = Decoder(module, chosen)
    decoder.attach(Pinning(decoder, record))
    return decoder.module


def ablation_output(out: PathLike) -> OutputFolder:
    check_output(out, "audit bias")
    return OutputFolder(Path(out) / _SUBFOLDER, "ablation", [INDEX])


def _read_ablation(given: object) -> Ablation:
    advice = "Give the --out folder of `audit bias`, or its result, and then the model."
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"A {type(given).__name__} is not an ablation. {advice}")
    for folder in (Path(given).expanduser() / _SUBFOLDER, Path(given).expanduser()):
        if (folder / INDEX).is_file() and isinstance(record := read_record(folder), Ablation):
            return record
    raise InputError(f"{given} holds no ablation. {advice}")
