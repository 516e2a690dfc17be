"""A decision threshold for each label of a multi-label task."""

from dataclasses import dataclass
from typing import Annotated

from calibrant.core.errors import InputError, unknown_name
from calibrant.core.options import Option
from calibrant.core.task import Task
from calibrant.decisions.settings import RuleSettings

_CHOICES = ("auto", "f1", "frequency", "none")


@dataclass(frozen=True, kw_only=True)
class Settings(RuleSettings):
    thresholds: Annotated[str, Option("|".join(_CHOICES), "How a multi-label task's thresholds are set.")] = (
        "auto"
    )

    def __post_init__(self) -> None:
        if self.thresholds not in _CHOICES:
            raise unknown_name("threshold rule", self.thresholds, _CHOICES)

    def check(self, task: Task) -> None:
        if self.thresholds not in ("auto", "f1") and task.kind != "multilabel":
            raise InputError(
                f"--thresholds is for multi-label tasks, but this one is {task.kind}. Leave it out."
            )
