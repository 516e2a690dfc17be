"""Whether the rows have drifted."""

from collections.abc import Iterator

from calibrant.decisions.section import Section
from calibrant.report.formats import count
from calibrant.report.page import Headline


class DriftSection(Section):
    place = "top"

    def headlines(self) -> Iterator[Headline]:
        if drift := self.results.get("drift"):
            meaning = f"in these {count(drift['rows'])} rows, against those the predictor was fitted on"
            yield Headline(
                "Drift" if drift["drifted"] else "No drift found", meaning, f"p = {drift['p_value']:.2g}"
            )

    def remarks(self) -> Iterator[tuple[str, str]]:
        if (drift := self.results.get("drift")) and drift["statement"] not in self.results.get("verdict", ""):
            yield "Drift", drift["statement"]


SECTION = DriftSection
