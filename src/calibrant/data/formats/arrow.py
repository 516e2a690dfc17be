"""Parquet and Arrow files, and the folders that `datasets` saves."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from calibrant.core.errors import InputError
from calibrant.data.cells import listed
from calibrant.data.formats.limits import check_unpacked
from calibrant.data.formats.objects import load_json
from calibrant.data.formats.opening import open_bytes
from calibrant.data.table import Origin, Table, distinct_names


def read_parquet(path: Path, chunk_rows: int) -> Iterator[Table]:
    with open_bytes(path) as file, _as_input_error(path, "a Parquet"):
        parquet = pq.ParquetFile(file)
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        check_unpacked(path, sum(group.total_byte_size for group in groups))
        yield from _tables(path, "Parquet", parquet.schema_arrow, parquet.iter_batches(chunk_rows))


def read_arrow(path: Path, chunk_rows: int) -> Iterator[Table]:
    with open_bytes(path) as file, _as_input_error(path, "an Arrow"):
        is_feather = file.read(6) == b"ARROW1"
        file.seek(0)
        reader = (pa.ipc.open_file if is_feather else pa.ipc.open_stream)(file)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_feather else reader
        chunks = (batch[at : at + chunk_rows] for batch in batches for at in range(0, len(batch), chunk_rows))
        yield from _tables(path, "Arrow", reader.schema, chunks)


def saved_files(folder: Path) -> list[Path]:
    """The rows' files, in order, if `save_to_disk` wrote this folder."""
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(state.parent for state in folder.glob("*/state.json"))
        if len(splits) > 1:
            names = listed([split.name for split in splits])
            raise InputError(f"{folder} holds the splits {names}. Name one, as in {splits[0]}.")
        folder = splits[0] if splits else folder
    if (folder / "state.json").is_file():
        with suppress(KeyError, TypeError):
            return [folder / file["filename"] for file in load_json(folder / "state.json")["_data_files"]]
    return []


def declared_classes(schema: pa.Schema) -> dict[str, Sequence[str]]:
    """The names behind each ClassLabel column, which `datasets` keeps in the schema."""
    found = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        for column, kind in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            kind = kind[0] if isinstance(kind, list) else kind.get("feature", kind)
            if isinstance(kind, Mapping) and kind.get("_type") == "ClassLabel":
                found[column] = kind["names"]
    return found


@contextmanager
def _as_input_error(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(f"{path} is damaged or not {kind} file ({error}). Export it again.") from error


def _tables(path: Path, kind: str, schema: pa.Schema, batches: Iterable[Any]) -> Iterator[Table]:
    origin, done = Origin(str(path), kind, class_names=declared_classes(schema)), 0
    distinct_names(schema.names, str(path))
    for batch in batches:
        batch.validate(full=True)  # Damage can leave texts that are not UTF-8.
        yield Table.of(origin, _frame(batch), range(done + 1, done + len(batch) + 1))
        done += len(batch)
    if not done:
        yield Table.of(origin, _frame(schema.empty_table()), ())


def _frame(rows: Any) -> pd.DataFrame:
    return rows.replace_schema_metadata().to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
