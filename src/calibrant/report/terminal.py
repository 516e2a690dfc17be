"""The summary that a command prints. All of it is `Text`, so that nothing a user wrote is read as markup."""

from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from calibrant.report.formats import (
    MISSING,
    Results,
    direction,
    duration,
    interval,
    number,
    percent,
    printable,
    signed,
)
from calibrant.report.ranking import Ranking

VERSUS = "vs map"
_SHORT_TITLES = {"accuracy": "Acc.", "coverage_90": "In 90%"}


def summary(results: Results) -> RenderableType:
    """The ranking, what was left out, the decisions, the warnings, and last the verdict."""
    ranking = Ranking(results)
    scores: list[RenderableType] = [*_table(ranking), Text()] if ranking.names() else []
    return Group(*scores, closing(results, _remarks(ranking)))


def closing(results: Results, remarks: Iterable[tuple[str, str]] = ()) -> RenderableType:
    """How every summary ends: the (label, text) remarks, the warnings and the verdict."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in (*remarks, *(("Warning", warning) for warning in results.get("warnings", ()))):
        grid.add_row(Text(label, "yellow" if label in ("Failed", "Warning") else "dim"), _text(text))
    above: list[RenderableType] = [grid, Text()] if grid.rows else []
    return Group(*above, _text(results.get("verdict", ""), "bold"))


class MethodTable(Table):
    """A row of figures for each method, with the selected one marked."""

    def __init__(self, selected: str, titles: Iterable[str]) -> None:
        super().__init__(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        self._selected = selected
        self.add_column("  Method", overflow="fold")
        for title in titles:
            self.add_column(title, justify="left" if title == VERSUS else "right", no_wrap=True)

    def add_method(self, name: str, *cells: RenderableType) -> None:
        chosen = name == self._selected
        self.add_row(_text(f"{'>' if chosen else ' '} {name}"), *cells, style="bold" if chosen else None)


def marked(text: str, difference: Results | None) -> Text:
    """A difference in something that is better when lower, starred if it is more than noise."""
    mark, colour = (("*", "green"), ("", ""), ("*", "red"))[direction(difference) + 1]
    return Text(text + mark, colour)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _table(ranking: Ranking) -> tuple[Table, Text]:
    others, compared = ranking.metrics()[1:3], ranking.has_differences
    timed = ranking.results.get("command") != "evaluate"
    titles = [_SHORT_TITLES.get(metric.key, metric.title) for metric in others]
    table = MethodTable(
        ranking.selected, ["NLL", "95% interval", *[VERSUS] * compared, *titles, *["Fit"] * timed]
    )
    for name in ranking.names():
        difference = ranking.difference(name, "nll")
        table.add_method(
            name,
            number(ranking.value(name, "nll")),
            interval(ranking.estimate(name, "nll")).replace(" to ", ", "),
            *[marked(signed(difference["value"]) if difference else MISSING, difference)] * compared,
            *(metric.style(ranking.value(name, metric.key)) for metric in others),
            *[duration(ranking.fitted[name].get("fit_seconds"))] * timed,
        )
    chosen_as = "selected on val" if "selection" in ranking.results else "the predictor"
    key = f"On {ranking.split}; lower NLL is better.  > {chosen_as}" + "  * more than noise" * compared
    return table, _text(key, "dim")


def _remarks(ranking: Ranking) -> Iterator[tuple[str, str]]:
    results = ranking.results
    for status in ("skipped", "failed"):
        for reason, names in ranking.unfitted(status).items():
            yield status.capitalize(), f"{', '.join(names)}: {reason}"
    for split in ranking.shifts:
        scores = ", ".join(f"{name} {number(ranking.value(name, 'nll', split))}" for name in ranking.pair)
        yield (
            "Shift",
            f"{split}: NLL of {scores}, base rates {number(ranking.about(split).get('base_rate_nll'))}.",
        )
    if ranking.thresholds:
        yield "Thresholds", ranking.thresholds
    if rule := results.get("abstention"):
        right = "" if rule["accuracy"] is None else f", {percent(rule['accuracy'])} of them correctly"
        outcome = (
            f" On test it answered {percent(rule['answered'])} of rows{right}." if rule["certified"] else ""
        )
        yield "Abstain", rule["statement"] + outcome
    if rule := results.get("sets"):
        covered = "" if rule["coverage"] is None else f"coverage {percent(rule['coverage'])}, "
        outcome = (
            f" On test: {covered}mean size {rule['mean_size']:.3g}." if rule["mean_size"] is not None else ""
        )
        yield "Sets", rule["statement"] + outcome
    for name, detectors in results.get("ood", {}).items():
        detector = "default" if "default" in detectors else next(iter(detectors))
        found = detectors[detector]
        flagged = f", {percent(found['flagged'])} flagged" if found.get("flagged") is not None else ""
        scores = f"AUROC {number(found['auroc'])}, FPR95 {percent(found['fpr95'])}"
        yield "OOD", f"{name}: {scores}{flagged} ({detector} detector)."
    if (drift := results.get("drift")) and drift["statement"] not in results.get("verdict", ""):
        yield "Drift", drift["statement"]
