"""The scores of `fuse`, and its findings in plain words."""

from calibrant.core.results import Results
from calibrant.methods.fusion.fitting import FUSED, GOLD_ONLY, POOLED
from calibrant.report.formats import direction

SUMMARIES = {
    FUSED: "Learns from both kinds of label, and learns how they differ.",
    GOLD_ONLY: "Ignores the cheap labels.",
    POOLED: "Learns from all labels as if they were equally good.",
}


def effect(methods: Results, split: str) -> str:
    """What the cheap labels do to NLL, beyond noise: helps, unclear or harms."""
    return ("helps", "unclear", "harms")[direction(methods[FUSED]["versus"][GOLD_ONLY][split]["nll"]) + 1]


def verdict(results: Results, split: str) -> str:
    methods = results["methods"]
    accuracy, nll = (
        {name: method["metrics"][split][key]["value"] for name, method in methods.items()}
        for key in ("accuracy", "nll")
    )
    opening = {
        "helps": "The cheap labels help",
        "unclear": "The cheap labels make no clear difference",
        "harms": "The cheap labels do harm",
    }[results["trust"]["effect"]]
    where = "on test" if split == "test" else "in cross-validation on the gold rows"
    text = (
        f"{opening}: {where}, {FUSED} is right {accuracy[FUSED]:.1%} of the time, against "
        f"{accuracy[GOLD_ONLY]:.1%} for {GOLD_ONLY} and {accuracy[POOLED]:.1%} for {POOLED}. The error in its "
        f"probabilities (NLL) is {nll[FUSED]:.3f}, against {nll[GOLD_ONLY]:.3f} and {nll[POOLED]:.3f}."
    )
    if not results["trust"]["informative"]:
        text = (
            "The cheap labels tell nothing: they follow the features no more clearly than shuffled labels do. So "
            f"{FUSED} ignores them, and is the same as {GOLD_ONLY}. It is right {accuracy[FUSED]:.1%} of the time "
            f"{where}, with an NLL of {nll[FUSED]:.3f}. For {POOLED} those are {accuracy[POOLED]:.1%} and "
            f"{nll[POOLED]:.3f}."
        )
    selected, fused = results["selected"], methods[FUSED]["versus"]
    against = methods[selected].get("versus", {}).get(GOLD_ONLY, {}).get(split)
    if against and (direction(against["nll"]) > 0 or direction(against["accuracy"]) < 0):
        measure = "NLL" if direction(against["nll"]) > 0 else "accuracy"
        return (
            f"The saved predictor, {selected}, is clearly worse than {GOLD_ONLY} in {measure}: use "
            f"--select {GOLD_ONLY}. {text}"
        )
    if selected == FUSED and direction(fused[POOLED][split]["nll"]) > 0:
        text += f" The probabilities of {POOLED} are better by more than noise; --select {POOLED} saves it."
    if selected != FUSED:
        text += f" The saved predictor is {selected}."
    return text


def trust_statement(trust: Results) -> str:
    agreement = trust["agreement"]
    if agreement["value"] is None:
        return (
            "How often the cheap labels are right cannot be told: too few items have both labels, and the gold "
            "rows alone reveal too little. Give gold labels to 20 or more random cheap rows."
        )
    share, span = f"{agreement['value']:.0%}", f"between {agreement['low']:.0%} and {agreement['high']:.0%}"
    if trust["basis"] == "counted":
        text = f"about {share} of the time ({span}; counted on the {trust['pairs']:,} items that have both)."
        differs = not agreement["low"] <= trust["chance"] <= agreement["high"]
    else:
        text = f"{span} of the time: about {share}, if its mistakes are random."
        differs = trust["informative"]
    if not differs:
        reading = "so the cheap source may be no better than chance"
    elif agreement["value"] > trust["chance"]:
        reading = "so the cheap source knows something"
    else:
        reading = "so the cheap source looks worse than chance: check whether its labels are swapped"
    return f"A cheap label matches the gold one {text} Guessing would match {trust['chance']:.0%}, {reading}."


def budget_statement(plan: Results) -> str:
    best = plan["best"]
    parts = [f"{best[kind]:,} {kind}" for kind in ("gold", "cheap") if best[kind]]
    gain, noun = best["gain"] * 100, "label" if best["gold"] + best["cheap"] == 1 else "labels"
    outcome = "less than 0.1 points" if gain < 0.1 else f"roughly {gain:.1f} points"
    return (
        f"If a gold label costs {plan['gold_cost']:g} and a cheap one {plan['cheap_cost']:g}, a budget of "
        f"{plan['budget']:,.10g} should buy {' and '.join(parts)} {noun}. "
        f"That is forecast to add {outcome} of accuracy, which can be out by a factor of two or more."
    )
