"""`audit errors`, through the public function. The truth is that of the traffic that the file samples."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from scipy import special

import calibrant

from .cases import Case, drawn, misses, sureness

CLASSES = ["cat", "dog", "fox"]
SPOILED = 0.2
"""The share of the app channel's labels that are the least likely class."""


def traffic(rng, rows):
    logits, labels = drawn(rng, rows)
    app = rng.random(rows) < 0.3
    labels = np.where(app & (rng.random(rows) < SPOILED), logits.argmin(1), labels)
    return logits, labels, app


@cache
def truth():
    logits, labels, app = traffic(np.random.default_rng(10**6), 10**6)
    right, probs = logits.argmax(1) == labels, special.softmax(logits, 1)
    brier = np.square(probs - np.eye(3)[labels]).sum(1).mean()
    bins = (15 * probs.max(1)).astype(int).clip(max=14)
    found = {"accuracy": right.mean(), "brier": brier, "effect": right[~app].mean() - right[app].mean()}
    return found | {"no effect": 0} | {f"bin {n}": right[bins == n].mean() for n in (9, 14)}


@cache
def predictor():
    logits, labels = drawn(np.random.default_rng(0), 60)
    val = pd.DataFrame(logits, columns=CLASSES).assign(label=np.array(CLASSES)[labels])
    return calibrant.fit(None, "map", scores="logits", val=val, detector="none")


@dataclass(frozen=True)
class Audit:
    """`chance` is an expression for each row's chance of a label. A row and its `copies` are labelled together."""

    rows: int
    chance: str
    copies: int = 1
    metadata: bool = True

    def results(self, seed):
        rng = np.random.default_rng(seed)
        logits, labels, app = traffic(rng, self.rows)
        known = {"confidence": sureness(logits), "answer": logits.argmax(1), "label": labels, "app": app}
        kept = rng.random(self.rows) < pd.eval(self.chance, local_dict=known)
        table = pd.DataFrame(logits, columns=CLASSES).assign(
            label=np.where(kept, np.array(CLASSES)[labels], ""),
            channel=np.where(app, "app", "web"),
            age=rng.normal(size=self.rows),
        )
        table = table if self.metadata else table.iloc[:, :4]
        table = table.loc[table.index.repeat(rng.integers(1, 2 * self.copies, self.rows))]
        return calibrant.audit_errors(predictor(), table).results

    def __call__(self, seed):
        results = self.results(seed)
        found = dict(results["estimates"])
        found |= {f"bin {min(int(15 * b['confidence']), 14)}": b["accuracy"] for b in results["reliability"]}
        if results["estimates"]["accuracy"]["value"] is not None:
            found |= {
                "effect" if f["name"] == "app" else "no effect": f["effect"] for f in results["features"]
            }
        return misses(found, truth())


CASES = [
    Case("audit errors: 50 random labels in 50,000 rows", Audit(50_000, "0.001", metadata=False), draws=40),
    Case("audit errors: 45 random labels in 1,500 rows", Audit(1500, "0.03")),
    Case("audit errors: each row about 5 times", Audit(200, "0.25", copies=5), draws=40),
    Case(
        "audit errors: mostly doubtful rows labelled",
        Audit(1000, "0.04 + 0.6 * (confidence < 0.7)"),
        draws=40,
    ),
    Case("audit errors: the chance falls smoothly to 0", Audit(1000, "4 * (1 - confidence) ** 2"), draws=40),
    Case("audit errors: only doubtful rows labelled", Audit(500, "0.5 * (confidence < 0.7)"), draws=10),
    Case("audit errors: only sure rows labelled", Audit(500, "0.3 * (confidence > 0.9)"), draws=10),
    Case("audit errors: one predicted class labelled", Audit(500, "0.4 * (answer == 0)"), draws=10),
    Case("audit errors: one true class left blank", Audit(500, "0.5 * (label > 0)"), draws=10),
]
