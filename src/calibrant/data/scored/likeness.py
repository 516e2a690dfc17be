"""Which columns of numbers look like probabilities, or like logits."""

import numpy as np


def in_unit(values: np.ndarray) -> np.ndarray:
    return ((values >= 0) & (values <= 1)).mean(0) > 0.9


def summing_to_one(values: np.ndarray, sure: list[int]) -> list[int]:
    """Columns whose rows sum to 1: a run of neighbours that holds the `sure` ones, or else just those."""
    usable = np.flatnonzero(in_unit(values)).tolist() if values.size else []
    totals = np.concatenate([[0], np.nanmean(values[:, usable], 0).cumsum()]) if usable else np.zeros(1)
    misses = np.abs(totals[None] - totals[:, None] - 1)
    runs = [usable[start:stop] for start, stop in np.argwhere(misses <= misses.min() + 1e-9)]
    for run in [*sorted(runs, key=len, reverse=True)[:1], usable, sure]:
        if len(run) > 1 and set(run) >= set(sure) and (np.abs(values[:, run].sum(1) - 1) < 0.03).mean() > 0.6:
            return run
    return []


def unlike_logits(values: np.ndarray, sure: np.ndarray, needed: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns that cannot be a class's logits, and those that may or may not be.

    A class that val lacks has logits like those of the others, and seldom the highest.
    """
    frame = np.ma.masked_invalid(values)
    whole = np.ma.filled((frame == frame.round()).all(0), False)
    positive = np.ma.filled((frame >= 0).all(0), False) & (len(values) >= 20)
    stray = np.zeros_like(sure)
    for odd in (whole, positive):
        if not odd[sure].any() and (~odd & ~stray).sum() >= max(needed, 2):
            stray |= odd
    if (~stray).sum() <= needed or not needed or len(values) < 20:
        return stray, np.zeros_like(sure)
    low, middle, high = np.quantile(frame.filled(frame.min()), [0.1, 0.3, 0.5], axis=0)
    usual = sure if sure.any() else ~stray
    spread, usual_spread = high - low, np.median((high - low)[usual])
    unlike = (np.abs(middle - np.median(middle[usual])) > 2 * usual_spread) | (spread > 2 * usual_spread)
    unlike |= spread < usual_spread / 2
    tops = np.bincount(np.where(stray, -np.inf, frame.filled(-np.inf)).argmax(1), minlength=len(sure))
    often = tops > max(10, 0.6 * len(values) / (~stray).sum())
    if not sure.any():  # The labels are indices, so the last columns are the ones that they do not reach.
        often &= (~stray).cumsum() > needed
        often &= needed <= 10
    return stray, ~sure & ~stray & (often | (unlike & (tops > 0.02 * len(values))))
