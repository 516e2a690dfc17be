"""The scores of `fuse`, and its findings in plain words."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from calibrant import metrics
from calibrant.core.prediction import Prediction
from calibrant.methods.fusion.fitting import FUSED, GOLD_ONLY, POOLED
from calibrant.metrics import Estimate, Scores, ranking
from calibrant.metrics.bootstrap import Statistic, as_array
from calibrant.workflows.reading import Split
from calibrant.workflows.results import Results

SUMMARIES = {
    FUSED: "Learns from both kinds of label, and learns how they differ.",
    GOLD_ONLY: "Ignores the cheap labels.",
    POOLED: "Learns from all labels as if they were equally good.",
}


class ClassScorer(metrics.Scorer):
    """Adds `auroc`: with more than two classes, the mean over those present of each one's against the rest."""

    def score(self, prediction: Prediction, thresholds: Tensor | None = None) -> Scores:
        scores = super().score(prediction, thresholds)
        columns = zip(as_array(prediction.mean).T, self._truth.T, strict=True)
        each = [
            ranking.resampled(self._bootstrap, probs, as_array(~truth), ranking.error_auroc).draws
            for probs, truth in columns
            if truth.any() and not truth.all()
        ]
        draws = np.ma.masked_invalid(each).mean(0).filled(np.nan) if each else np.full(1, np.nan)
        return Scores(scores._statistics | {"auroc": Statistic(draws)})

    def base_rate_warning(self, name: str, scores: Mapping[str, Estimate]) -> list[str]:
        nll, guess = scores["nll"]["value"], self.base_rate_nll
        if nll is None or guess < 1e-9 or nll <= guess:
            return []
        return [
            f"{name} does no better than always guessing the base rates (NLL {nll:.4f} against {guess:.4f}). "
            "Do not trust it."
        ]


def described(split: Split, truncated: int) -> Results:
    return {"role": split.name, "rows": len(split), "truncated": truncated, "read": split.rows.note}


def _direction(difference: Results) -> int:
    return 0 if difference["low"] is None else (difference["low"] > 0) - (difference["high"] < 0)


def effect(methods: Results, split: str) -> str:
    """What the cheap labels do to NLL, beyond noise: helps, unclear or harms."""
    return ("helps", "unclear", "harms")[_direction(methods[FUSED]["versus"][GOLD_ONLY][split]["nll"]) + 1]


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
    better = [name for name, by in methods[FUSED]["versus"].items() if _direction(by[split]["nll"]) > 0]
    if better and results["selected"] == FUSED:
        best = min(better, key=lambda name: nll[name])
        text += f" The probabilities of {best} are better by more than noise; --select {best} saves it."
    return text


def trust_statement(trust: Results) -> str:
    agreement = trust["agreement"]
    if agreement["value"] is None:
        return (
            "How often the cheap labels are right cannot be told: too few items have both labels, and the gold "
            "rows alone reveal too little. Give gold labels to 20 or more random cheap rows."
        )
    basis = (
        f"counted on the {trust['pairs']:,} items that have both"
        if trust["basis"] == "counted"
        else "inferred, supposing that its mistakes are random"
    )
    if agreement["low"] > trust["chance"]:
        reading = "so the cheap source knows something"
    elif agreement["high"] < trust["chance"]:
        reading = "so the cheap source is worse than chance: check whether its labels are swapped"
    else:
        reading = "so the cheap source may be no better than chance"
    return (
        f"A cheap label matches the gold one about {agreement['value']:.0%} of the time (between "
        f"{agreement['low']:.0%} and {agreement['high']:.0%}; {basis}). Guessing would match "
        f"{trust['chance']:.0%}, {reading}."
    )


def budget_statement(plan: Results) -> str:
    best = plan["best"]
    parts = [f"{best[kind]:,} {kind}" for kind in ("gold", "cheap") if best[kind]]
    gain, noun = best["gain"] * 100, "label" if best["gold"] + best["cheap"] == 1 else "labels"
    outcome = "less than 0.1 points" if gain < 0.1 else f"roughly {gain:.1f} points"
    return (
        f"If a gold label costs {plan['gold_cost']:g} and a cheap one {plan['cheap_cost']:g}, a budget of "
        f"{plan['budget']:,.10g} should buy {' and '.join(parts)} {noun}. "
        f"That is forecast to add {outcome} of accuracy."
    )
