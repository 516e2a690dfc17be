"""Label sets and intervals that hold the truth as often as promised."""

from dataclasses import dataclass
from typing import Annotated

from calibrant.core.options import Option
from calibrant.decisions.settings import RuleSettings


@dataclass(frozen=True, kw_only=True)
class Settings(RuleSettings):
    set_coverage: Annotated[
        float | None, Option("C", "Give label sets or intervals with this coverage, such as 0.9.")
    ] = None

    def __post_init__(self) -> None:
        if self.set_coverage is not None:
            self._check_share("set_coverage", 0.9)

    def guarantee(self) -> str | None:
        return None if self.set_coverage is None else "--set-coverage"
