"""`load`, and the functions that take a saved predictor."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from calibrant.core.arguments import PathLike, as_list, as_names, decoding
from calibrant.core.errors import InputError
from calibrant.core.settings import check_count
from calibrant.data import Columns, check_writable_format, table_writer
from calibrant.engine.progress import progress_bar
from calibrant.engine.results import Result, check_output
from calibrant.models.processes import sharing
from calibrant.serving.answerer import DeployedAnswerer
from calibrant.serving.deployed import Deployed, LoadOptions
from calibrant.serving.fusion import DeployedFusion
from calibrant.serving.predictor import Predictor
from calibrant.serving.service import Service
from calibrant.storage.answer import AnswerPackage
from calibrant.storage.folders import OutputFile
from calibrant.storage.fuse import FusionPackage
from calibrant.storage.package import Package
from calibrant.storage.records import predictor_folder, read_record

_OPENERS: dict[type, Callable[[Any, Path, LoadOptions], Service]] = {
    Package: Deployed.open,
    AnswerPackage: DeployedAnswerer.open,
    FusionPackage: DeployedFusion.open,
}


def load(
    path: PathLike,
    *,
    model: Any = None,
    adapter: PathLike | None = None,
    member: Any = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    dtype: str | None = None,
    device: str | None = None,
) -> Predictor:
    """Open a saved predictor, or the one in a command's output folder.

    `model` takes weights that have moved, or the `nn.Module` that it was fitted on. Other weights are refused.
    `adapter` takes an adapter that has moved.
    """
    folder = predictor_folder(path)
    record = read_record(folder)
    if not isinstance(record, Package | AnswerPackage | FusionPackage):
        raise InputError(
            f"{folder} holds a {record.tag!r} record, not a predictor. Give a predictor's folder."
        )
    if adapter is not None and not (record.models and record.models[0].adapter_fingerprint):
        raise InputError(f"{folder} was fitted without an adapter. Leave --adapter out.")
    options = LoadOptions(
        model=model,
        adapter=adapter,
        member=as_list(member),
        tokenizer=tokenizer,
        dtype=dtype,
        device=device,
        trust_remote_code=trust_remote_code,
    )
    return Predictor(_OPENERS[type(record)](record, folder, options))


@decoding
def predict(
    predictor: PathLike | Predictor,
    data: Any,
    *,
    out: PathLike | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    model: Any = None,
    adapter: PathLike | None = None,
    member: Any = None,
    trust_remote_code: bool = False,
    score_columns: str | Sequence[str] | None = None,
    encoding: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
) -> pd.DataFrame | None:
    """The rows of `data` with their predictions. With `out` they stream to that file, and None is returned."""
    processes = sharing(device)
    output = None if out is None else processes.on_main(lambda: OutputFile(out))
    if output is not None:
        check_writable_format(output.path)
    opened = opened_predictor(
        predictor,
        model=model,
        adapter=adapter,
        member=member,
        trust_remote_code=trust_remote_code,
        dtype=dtype,
        device=device,
    )
    if isinstance(service := opened._service, Deployed):
        opened = Predictor(Deployed(service.package, service.encoder, processes))
    if output is None:
        return opened.predict(
            data, text_column=text_column, text_pair_column=text_pair_column, score_columns=score_columns
        )
    frames = opened._service.frames(
        data, Columns(text=text_column, text_pair=text_pair_column, scores=as_names(score_columns))
    )
    if not processes.is_main:
        deque(frames, maxlen=0)  # Its share of each chunk is run as it is read.
        return None
    done = 0
    with progress_bar() as progress, output.replace() as file, table_writer(file, output.path) as write:
        for frame in frames:
            write(frame)
            progress("rows", done := done + len(frame), 0)
    return None


@decoding
def evaluate(
    predictor: PathLike | Predictor,
    data: Any,
    *,
    out: PathLike | None = None,
    label_map: PathLike | Mapping[str, Sequence[str]] | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    model: Any = None,
    adapter: PathLike | None = None,
    member: Any = None,
    trust_remote_code: bool = False,
    seed: int = 0,
    score_columns: str | Sequence[str] | None = None,
    encoding: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
) -> Result:
    """Test `data` for drift and, if it has labels, score the predictor on it beside the model as it is."""
    check_count("seed", seed, least=0)
    check_output(out, "evaluate")
    opened = opened_predictor(
        predictor,
        model=model,
        adapter=adapter,
        member=member,
        trust_remote_code=trust_remote_code,
        dtype=dtype,
        device=device,
    )
    columns = Columns(
        text=text_column,
        text_pair=text_pair_column,
        label=label_column,
        group=group_column,
        scores=as_names(score_columns),
    )
    with progress_bar() as progress:
        result = Result(opened._service.evaluate(data, columns, label_map, int(seed), progress))
    if out is not None:
        result.save(out)
    return result


def opened_predictor(predictor: PathLike | Predictor, **options: Any) -> Predictor:
    if not isinstance(predictor, Predictor):
        return load(predictor, **options)
    for name in ("model", "adapter", "member", "dtype", "device"):
        if options.get(name) is not None:
            raise InputError(
                f"The predictor is already open, so {name} has no effect. Pass it to load instead."
            )
    return predictor
