"""The rows that shaped a model, and where the other members of its ensemble are.

People upload a model's folder, and a hash of a row confirms a guess at it. So the record of those rows is kept in
the user's own data folder, under a hash of the weights.
"""

import hashlib
import json
import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import or_
from pathlib import Path

import numpy as np
import platformdirs
from safetensors import SafetensorError, safe_open

from calibrant.core.errors import InputError
from calibrant.core.files import atomic
from calibrant.models.loading import hub

FORMAT = 1
SEEN_FILE, MEMBERS = "seen_rows.json", "members"  # Format 1 folders hold their record as SEEN_FILE.
_WEIGHTS = (("model.safetensors", "model-*.safetensors"), ("adapter_model.safetensors",))
_VALUES_HASHED = 1024


@dataclass(frozen=True)
class Seen:
    """Hashes of the inputs and groups that a model was `trained` on, and that its checkpoint was `selected` on."""

    trained: frozenset[str] = frozenset()
    selected: frozenset[str] = frozenset()

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(self.trained | other.trained, self.selected | other.selected)

    def remember(self, folder: Path) -> None:
        """Add these rows to the records of the model in `folder`, and of an adapter in a folder below it."""
        for key in {key for place in (folder, *folder.glob("adapter")) for key in _keys(place)}:
            seen = self | _read(path := records_folder() / key)
            stored = {"format": FORMAT, "trained": sorted(seen.trained), "selected": sorted(seen.selected)}
            with atomic(path) as temporary:
                temporary.write_text(json.dumps(stored), encoding="utf-8")


def _records_path() -> Path:
    root = os.environ.get("CALIBRANT_STATE") or platformdirs.user_data_dir("calibrant", appauthor=False)
    return Path(root).expanduser() / "seen"


def records_folder() -> Path:
    """Made if need be, and closed to other users."""
    folder = _records_path()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Cannot record the rows that the model sees in {folder}: {error.strerror}. Set CALIBRANT_STATE to a "
            "private folder that lasts."
        ) from error
    return folder


def _keys(folder: Path) -> list[str]:
    """The names of the records for the model and the adapter in a folder.

    Each hashes the first values of every tensor, so it is quick, and survives new file names and shards.
    """
    keys = []
    for patterns in _WEIGHTS:
        digests = set()
        for file in (file for pattern in patterns for file in folder.glob(pattern)):
            with (
                suppress(OSError, SafetensorError),
                safe_open(file, "pt") as tensors,
            ):  # Loading reports damage.
                for part in map(tensors.get_slice, tensors.keys()):
                    if (shape := part.get_shape()) and math.prod(shape):
                        start = part[: min(shape[0], math.ceil(_VALUES_HASHED / math.prod(shape[1:])))]
                        digests.add(hashlib.sha256(start.float().numpy().tobytes()).digest())
        if digests:
            keys.append(f"{hashlib.sha256(b''.join(sorted(digests))).hexdigest()}.json")
    return keys


def _group_hash(group: str) -> str:
    return hashlib.sha256(b"group " + group.encode(errors="surrogatepass")).hexdigest()[:32]


def hashes_of(ids: Iterable[str], groups: Sequence[str] | None) -> frozenset[str]:
    return frozenset(ids) | {_group_hash(group) for group in groups or () if group}


def among(hashes: frozenset[str], ids: Sequence[str], groups: Sequence[str] | None) -> np.ndarray:
    """Whether each row's input or group is one of `hashes`."""
    rows = zip(ids, groups or [""] * len(ids), strict=True)
    return np.array([row in hashes or (group != "" and _group_hash(group) in hashes) for row, group in rows])


def read_seen(source: str | os.PathLike[str] | None) -> Seen:
    """Nothing, for a model that `finetune` or `distill` did not train for this user."""
    if source is None:
        return Seen()
    paths = [hub.folder_of(source, SEEN_FILE) / SEEN_FILE]
    if any(_records_path().glob("*.json")):
        folder = hub.folder_of(source, *(pattern for patterns in _WEIGHTS for pattern in patterns))
        paths += [_records_path() / key for key in _keys(folder)]
    return reduce(or_, map(_read, paths))


def _read(path: Path) -> Seen:
    if not path.is_file():
        return Seen()
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] <= FORMAT:
            return Seen(frozenset(stored["trained"]), frozenset(stored["selected"]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged, so the rows that the model saw are unknown. Restore it."
        ) from error
    raise InputError(f"{path} was written by a newer calibrant. Upgrade this one.")


def member_folder(folder: Path, member: int) -> Path:
    """Members count from 0. The first is the folder itself, which so stays an ordinary model."""
    return folder / MEMBERS / str(member + 1) if member else folder
