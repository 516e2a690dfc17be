"""How often the sets hold the truth."""

from collections.abc import Iterator

from calibrant.decisions.section import Section
from calibrant.report.formats import percent, target
from calibrant.report.page import Headline


class SetsSection(Section):
    def headlines(self) -> Iterator[Headline]:
        if (rule := self.results.get("sets")) and rule["certified"] and rule["coverage"] is not None:
            holder = "conformal intervals" if rule["kind"] == "intervals" else "label sets"
            meaning = f"of the true answers are inside the {holder}"
            yield Headline(percent(rule["coverage"]), meaning, f"the target is {target(rule['target'])}")

    def remarks(self) -> Iterator[tuple[str, str]]:
        if rule := self.results.get("sets"):
            covered = "" if rule["coverage"] is None else f"coverage {percent(rule['coverage'])}, "
            outcome = (
                "" if rule["mean_size"] is None else f" On test: {covered}mean size {rule['mean_size']:.3g}."
            )
            yield "Sets", rule["statement"] + outcome


SECTION = SetsSection
