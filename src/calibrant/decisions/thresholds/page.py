"""What a multi-label predictor's thresholds cost and buy, or what tuned ones would."""

from collections.abc import Iterator

from calibrant.decisions.section import Section
from calibrant.report.formats import number, percent


class ThresholdsSection(Section):
    place = "details"

    def remarks(self) -> Iterator[tuple[str, str]]:
        ranking, keys = self.ranking, ("accuracy", "macro_f1")
        exact, f1 = (ranking.value(ranking.selected, key) for key in keys)
        if untuned := self.results.get("thresholds", {}).get("untuned"):
            other = [untuned[key]["value"] for key in keys]
            words = "Each label has its own threshold", "at 0.5 they would be"
        else:
            other = [ranking.value(ranking.selected, f"{key}_tuned") for key in keys]
            words = "Every label's threshold is 0.5", "with --thresholds f1 they would be"
        if other[0] is not None and "selection" in self.results:
            scores = f"On {ranking.split}, exact match is {percent(exact)} and macro F1 {number(f1)}"
            yield (
                "Thresholds",
                f"{words[0]}. {scores}; {words[1]} {percent(other[0])} and {number(other[1])}.",
            )


SECTION = ThresholdsSection
