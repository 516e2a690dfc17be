"""What the detectors flag."""

from collections.abc import Iterator

from matplotlib.axes import Axes

from calibrant.decisions.section import Section
from calibrant.report.figures import INK, figure_name, legend, row_axes
from calibrant.report.formats import Results, depth, number, percent, shorten, target
from calibrant.report.page import Headline


class DetectorSection(Section):
    def headlines(self) -> Iterator[Headline]:
        if not (rule := self.results.get("detector")) or not rule["certified"]:
            return
        for name, detectors in self.results.get("ood", {}).items():
            if (flagged := detectors.get("default", {}).get("flagged")) is not None:
                detail = f"and {percent(rule['flagged'])} of test rows"
                yield Headline(percent(flagged), f"of the rows of {name} are flagged as unfamiliar", detail)
        if self.results.get("drift"):
            expected = f"about {target(rule['false_alarm'])} would be with no drift"
            yield Headline(percent(rule["flagged"]), "of rows are flagged as unfamiliar", expected)

    def remarks(self) -> Iterator[tuple[str, str]]:
        for name, detectors in self.results.get("ood", {}).items():
            detector = "default" if "default" in detectors else next(iter(detectors))
            found = detectors[detector]
            flagged = f", {percent(found['flagged'])} flagged" if found.get("flagged") is not None else ""
            scores = f"AUROC {number(found['auroc'])}, FPR95 {percent(found['fpr95'])}"
            yield "OOD", f"{name}: {scores}{flagged} ({detector} detector)."

    def figures(self) -> Iterator[tuple[str, Axes]]:
        for name, found in self.results.get("ood_layers", {}).items():
            if found["layers"]:
                yield figure_name("ood", name), _by_layer(found)


SECTION = DetectorSection


def _by_layer(found: Results) -> Axes:
    axes = row_axes([depth(layer) for layer in found["layers"]], "AUROC (right is better)", least_height=3.0)
    for score, aurocs in found["auroc"].items():
        axes.plot(aurocs, range(len(aurocs)), marker="o", label=shorten(score, 16))
    if found["default"] is not None:
        axes.axvline(found["default"], color=INK, linewidth=1, linestyle="--", label="saved detector")
    legend(axes, 4)
    return axes
