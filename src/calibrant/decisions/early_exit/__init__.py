"""Stop each row at the first depth where it is sure enough, and promise that few answers change."""

from dataclasses import dataclass
from typing import Annotated

from calibrant.core.errors import InputError
from calibrant.core.options import Option
from calibrant.core.task import Task
from calibrant.decisions.settings import RuleSettings

FLAG = "--early-exit"
_DETECTORS = ("default", "none", "nearest-row", "cosine-mean", "mahalanobis-mean")  # means over layers


@dataclass(frozen=True, kw_only=True)
class Settings(RuleSettings):
    early_exit: Annotated[
        float | None,
        Option("A", "Skip a row's upper blocks, keeping at least this share of the answers, such as 0.99."),
    ] = None

    def __post_init__(self) -> None:
        if self.early_exit is None:
            return
        self._check_share("early_exit", 0.99)
        if (detector := getattr(self, "detector", "none")) not in _DETECTORS:
            raise InputError(
                f"The detector {detector!r} cannot score a row that leaves early. With {FLAG}, choose from: "
                f"{', '.join(_DETECTORS)}."
            )

    def check(self, task: Task) -> None:
        if self.early_exit is not None and (task.kind == "regression" or task.options or task.judged):
            raise InputError(f"{FLAG} is for tasks with one fixed set of labels. Leave it out.")

    def guarantee(self) -> str | None:
        return None if self.early_exit is None else FLAG
