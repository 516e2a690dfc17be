"""The few figures that a reader with no background needs, in plain words."""

from collections.abc import Iterator
from itertools import chain, islice

from calibrant.report.formats import count, direction, interval, number, percent, signed, target
from calibrant.report.page import Headline
from calibrant.report.ranking import Ranking


def headlines(ranking: Ranking) -> list[Headline]:
    found = chain(_broken(ranking), _quality(ranking), _gain(ranking), _decisions(ranking), _cost(ranking))
    return list(islice(found, 4))


def _broken(ranking: Ranking) -> Iterator[Headline]:
    if (rule := ranking.results.get("abstention")) and not rule["certified"]:
        goal = f"the target of {target(rule['target'])} accuracy"
        yield Headline("No promise", f"{goal} could not be certified", "every row abstains")


def _quality(ranking: Ranking) -> Iterator[Headline]:
    task, rows = (
        ranking.results["task"],
        f"{count(ranking.about(ranking.split).get('rows'))} {ranking.split} rows",
    )
    for key, style, meaning in (
        (
            "accuracy",
            percent,
            f"of {rows} " + ("have every label right" if task == "multilabel" else "are right"),
        ),
        ("ece", percent, "calibration error: the average gap between confidence and reality"),
        ("rmse", number, f"is the typical error on {rows} (RMSE)"),
        ("coverage_90", percent, "of true values fall inside the 90% interval"),
    ):
        if (value := ranking.value(ranking.selected, key)) is not None:
            # Not `map`'s own figure, which has thresholds too if the user named a rule.
            change = (ranking.difference(ranking.selected, key) or {}).get("value")
            before = None if change is None else value - change
            detail = f"95% interval {interval(ranking.estimate(ranking.selected, key), style)}"
            yield Headline(
                style(value), meaning, detail + ("" if before is None else f"; was {style(before)}")
            )


def _gain(ranking: Ranking) -> Iterator[Headline]:
    difference, before = ranking.difference(ranking.selected, "nll"), ranking.value("map", "nll")
    after, meaning = ranking.value(ranking.selected, "nll"), "error in the probabilities (NLL)"
    if after is None:
        return
    if difference is None or before is None:
        guess = ranking.about(ranking.split).get("base_rate_nll")
        yield Headline(
            number(after), meaning, "" if guess is None else f"{number(guess)} by guessing base rates"
        )
        return
    change = difference["value"]
    # A density's NLL has no natural zero, so a share of it would mean nothing.
    if ranking.results["task"] == "regression" or before == 0:
        size, meaning = signed(change), "change in the error of the predicted distributions (NLL)"
    else:
        size = f"{percent(abs(change) / before)} {'more' if change > 0 else 'less'}"
    noise = "more than noise" if direction(difference) else "which may be noise"
    yield Headline(size, meaning, f"from {number(before)} to {number(after)}, {noise}")


def _decisions(ranking: Ranking) -> Iterator[Headline]:
    results = ranking.results
    if drift := results.get("drift"):
        meaning = f"in these {count(drift['rows'])} rows, against those the predictor was fitted on"
        yield Headline(
            "Drift" if drift["drifted"] else "No drift found", meaning, f"p = {drift['p_value']:.2g}"
        )
    if (rule := results.get("abstention")) and rule["certified"]:
        goal = f"the target of {target(rule['target'])} accuracy"
        right = "" if rule["accuracy"] is None else f"{percent(rule['accuracy'])} of those answers are right"
        void = drift and drift["drifted"]
        meaning = f"of rows are answered, {'but drift voids' if void else 'aiming at'} {goal}"
        yield Headline(percent(rule["answered"]), meaning, right)
    if (rule := results.get("sets")) and rule["certified"] and rule["coverage"] is not None:
        holder = "conformal intervals" if rule["kind"] == "intervals" else "label sets"
        meaning = f"of the true answers are inside the {holder}"
        yield Headline(percent(rule["coverage"]), meaning, f"the target is {target(rule['target'])}")
    if (rule := results.get("detector")) and rule["certified"]:
        for name, detectors in results.get("ood", {}).items():
            if (flagged := detectors.get("default", {}).get("flagged")) is not None:
                detail = f"and {percent(rule['flagged'])} of test rows"
                yield Headline(percent(flagged), f"of the rows of {name} are flagged as unfamiliar", detail)
        if drift:
            expected = f"about {target(rule['false_alarm'])} would be with no drift"
            yield Headline(percent(rule["flagged"]), "of rows are flagged as unfamiliar", expected)


def _cost(ranking: Ranking) -> Iterator[Headline]:
    before, after = (
        ranking.fitted.get(name, {}).get("predict_seconds") for name in ("map", ranking.selected)
    )
    if before and after and ranking.selected != "map" and ranking.results.get("model"):
        passes = ranking.fitted[ranking.selected].get("passes", 1)
        detail = "one forward pass" if passes == 1 else f"{passes} forward passes"
        yield Headline(f"{after / before:.2f}×", "the time that the model alone takes to predict", detail)
