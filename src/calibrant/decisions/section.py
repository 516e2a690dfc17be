"""A rule's part of a report. It reads results alone, so nothing here imports torch."""

from collections.abc import Iterable
from typing import ClassVar, Literal

from matplotlib.axes import Axes

from calibrant.decisions import modules
from calibrant.report.page import Headline
from calibrant.report.ranking import Ranking


class Section:
    """Each part is empty if the results lack the rule's keys. The template sees this object as `section`."""

    place: ClassVar[Literal["top", "decisions", "details"]] = "decisions"

    def __init__(self, ranking: Ranking) -> None:
        self.ranking, self.results = ranking, ranking.results

    @property
    def template(self) -> str:
        return "/".join([*self.__module__.split(".")[1:-1], "section.html"])

    def alarms(self) -> Iterable[Headline]:
        """Headlines that come before all others."""
        return ()

    def headlines(self) -> Iterable[Headline]:
        return ()

    def remarks(self) -> Iterable[tuple[str, str]]:
        """(label, text), for the terminal and for notebooks."""
        return ()

    def figures(self) -> Iterable[tuple[str, Axes]]:
        return ()


def sections(ranking: Ranking) -> list[Section]:
    return [module.SECTION(ranking) for module in modules("page")]
