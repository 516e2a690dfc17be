"""What `finetune` leaves beside a model: the rows that shaped it, and the other members of its ensemble."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calibrant.core.errors import InputError

FORMAT = 1
SEEN_FILE, MEMBERS = "seen_rows.json", "members"


@dataclass(frozen=True)
class Seen:
    """Hashes of the inputs and groups that a model was `trained` on, and that its checkpoint was `selected` on."""

    trained: frozenset[str] = frozenset()
    selected: frozenset[str] = frozenset()

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(self.trained | other.trained, self.selected | other.selected)

    def write(self, folder: Path) -> None:
        stored = {"format": FORMAT, "trained": sorted(self.trained), "selected": sorted(self.selected)}
        (folder / SEEN_FILE).write_text(json.dumps(stored), encoding="utf-8")


def _group_hash(group: str) -> str:
    return hashlib.sha256(b"group " + group.encode(errors="surrogatepass")).hexdigest()[:32]


def hashes_of(ids: Iterable[str], groups: Sequence[str] | None) -> frozenset[str]:
    return frozenset(ids) | {_group_hash(group) for group in groups or () if group}


def among(hashes: frozenset[str], ids: Sequence[str], groups: Sequence[str] | None) -> np.ndarray:
    """Whether each row's input or group is one of `hashes`."""
    rows = zip(ids, groups or [""] * len(ids), strict=True)
    return np.array([row in hashes or (group != "" and _group_hash(group) in hashes) for row, group in rows])


def read_seen(source: str | None) -> Seen:
    """Nothing, for a model that `finetune` did not write."""
    if source is None or not (path := Path(source) / SEEN_FILE).is_file():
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


def other_members(model: str | os.PathLike[str]) -> list[Path]:
    """The folders of the finished members, after the first."""
    found: list[Path] = []
    root = Path(os.path.expanduser(model))  # noqa: PTH111, as Path.expanduser raises on "~no one"
    while os.path.isfile((folder := member_folder(root, len(found) + 1)) / "config.json"):  # noqa: PTH113
        found.append(folder)
    return found
