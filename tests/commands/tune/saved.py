"""The search that format_1.sql holds the first six trials of."""

import numpy as np
import pandas as pd

import calibrant


def scores(rows=150, seed=0):
    """Overconfident logits, in eighths so that every machine reads the same numbers."""
    rng = np.random.RandomState(seed)
    logits = np.round(8 * rng.normal(0, 4, (rows, 3))) / 8
    labels = (logits / 3 + rng.gumbel(size=(rows, 3))).argmax(1)
    return pd.DataFrame(logits, columns=list("abc")).assign(label=np.array(list("abc"))[labels])


def tune_scores(out, trials, **changes):
    given = {"target": "mc-temperature", "scores": "logits", "val": scores()}
    return calibrant.tune(out=out, trials=trials, **given | changes)
