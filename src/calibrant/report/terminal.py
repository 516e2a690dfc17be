"""The summary that a command prints. All of it is `Text`, so that nothing a user wrote is read as markup."""

from collections.abc import Iterator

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

_SHORT_TITLES = {"accuracy": "Acc.", "coverage_90": "In 90%"}


def summary(results: Results) -> RenderableType:
    """The ranking, what was left out, the decisions, the warnings, and last the verdict."""
    ranking = Ranking(results)
    remarks = Table.grid(padding=(0, 2))
    remarks.add_column(no_wrap=True)
    remarks.add_column(overflow="fold")
    for label, text in _remarks(ranking):
        remarks.add_row(Text(label, "yellow" if label in ("Failed", "Warning") else "dim"), _text(text))
    parts: list[RenderableType] = [*_table(ranking), Text()] if ranking.names() else []
    if remarks.rows:
        parts += [remarks, Text()]
    return Group(*parts, _text(results.get("verdict", ""), "bold"))


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _table(ranking: Ranking) -> tuple[Table, Text]:
    others = ranking.metrics()[1:3]
    timed = ranking.results.get("command") != "evaluate"
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("  Method", overflow="fold")
    titles = [_SHORT_TITLES.get(metric.key, metric.title) for metric in others]
    for title in ("NLL", "95% interval", "vs map", *titles, *["Fit"] * timed):
        table.add_column(title, justify="left" if title == "vs map" else "right", no_wrap=True)
    for name in ranking.names():
        chosen, difference = name == ranking.selected, ranking.difference(name, "nll")
        mark, colour = (("*", "green"), ("", ""), ("*", "red"))[direction(difference) + 1]
        table.add_row(
            _text(f"{'>' if chosen else ' '} {name}"),
            number(ranking.value(name, "nll")),
            interval(ranking.estimate(name, "nll")).replace(" to ", ", "),
            Text((signed(difference["value"]) if difference else MISSING) + mark, colour),
            *(metric.style(ranking.value(name, metric.key)) for metric in others),
            *[duration(ranking.fitted[name].get("fit_seconds"))] * timed,
            style="bold" if chosen else None,
        )
    chosen_as = "selected on val" if "selection" in ranking.results else "the predictor"
    return table, _text(f"On {ranking.split}; lower NLL is better.  > {chosen_as}  * more than noise", "dim")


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
    for warning in results.get("warnings", ()):
        yield "Warning", warning
