"""All that a run needs to go on, in one safetensors file, so that one rename makes it whole."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from calibrant.core.errors import InputError
from calibrant.training.staging import staged

FORMAT = 1
CHECKPOINT = "checkpoint.safetensors"


@dataclass
class History:
    """`losses` has one training loss a step. Each of `evaluations` has a `step`, a `loss` and maybe more.

    `seconds` and `tokens` count the steps alone, without validation and checkpoints.
    """

    losses: list[float] = field(default_factory=list)
    evaluations: list[dict[str, float]] = field(default_factory=list)
    tokens: int = 0
    seconds: float = 0.0

    @property
    def step(self) -> int:
        return len(self.losses)

    @property
    def best(self) -> dict[str, float]:
        """The evaluation with the lowest loss, the earliest among equals."""
        return min(self.evaluations, key=lambda scores: scores["loss"])


@dataclass(frozen=True)
class Checkpoint:
    """`settings` are all that decides the run's result, as JSON values."""

    settings: Mapping[str, Any]
    history: History
    tensors: Mapping[str, Tensor]

    def part(self, prefix: str) -> dict[str, Tensor]:
        start = prefix + "/"
        return {name.removeprefix(start): t for name, t in self.tensors.items() if name.startswith(start)}


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    state = {"format": FORMAT, "settings": checkpoint.settings, "history": asdict(checkpoint.history)}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in checkpoint.tensors.items()}
    with staged(path.parent) as staging:
        save_file(tensors, staging / path.name, {"calibrant": json.dumps(state)})


def read_checkpoint(path: Path, *, with_tensors: bool = True) -> Checkpoint:
    try:
        with safe_open(path, "pt") as stored:
            state = json.loads(stored.metadata()["calibrant"])
            check_format(path, state["format"], FORMAT)
            names = stored.keys() if with_tensors else ()
            tensors = {name: stored.get_tensor(name).clone() for name in names}
            return Checkpoint(state["settings"], History(**state["history"]), tensors)
    except (OSError, SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"The checkpoint {path} is damaged. Delete it to train from the start.") from error


def check_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise InputError(
            f"{path} has format {found}, and this version reads up to {newest}. Upgrade calibrant."
        )


def check_same_run(folder: Path, stored: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Refuse to go on with a run that was started differently. A setting that it lacks is not compared."""
    for name, value in json.loads(json.dumps(settings)).items():
        if stored.get(name, value) != value:
            what, digest = name.removesuffix("_hash").replace("_", " "), name.endswith("_hash")
            before, now = ("unset" if one is None else one for one in (stored[name], value))
            difference = f"other {what}" if digest else f"{what} {before}, not {now}"
            raise InputError(
                f"{folder} holds a run with {difference}. Repeat its settings to resume it, or choose another --out."
            )
