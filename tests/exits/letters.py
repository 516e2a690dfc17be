"""Texts whose label is their commonest letter, which the lowest layers of any model can mostly tell."""

import numpy as np
import pandas as pd

LABELS = ("a", "b", "c")


def letters(rows, seed):
    generator, found = np.random.default_rng(seed), []
    for _ in range(rows):
        label = int(generator.integers(3))
        chances = np.where(np.arange(6) == label, 0.5, 0.1)
        found.append(
            ("".join(generator.choice(list("abcxyz"), generator.integers(5, 14), p=chances)), LABELS[label])
        )
    return pd.DataFrame(found, columns=["text", "label"])
