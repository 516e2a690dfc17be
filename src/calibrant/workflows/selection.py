"""Choose a method by its out-of-fold NLL on val."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.methods.registry import BASELINE, REFERENCE

STANDARD_ERRORS = 2.0
_UNSEEN_MISTAKE = 2.0  # nats


@dataclass(frozen=True)
class Selection:
    name: str
    reference: str
    reason: str
    beats_map: bool


def clear_gain(losses: Tensor, reference: Tensor, groups: Tensor, columns: int) -> bool:
    """Whether the mean of the paired row gains is above two standard errors, with groups as the units.

    The variance includes one mistake that val may have missed. Without it, a small val split with no errors
    would crown whichever method is the most confident. `columns` is how many labels a row's loss averages.
    """
    gains = reference - losses
    index = groups.unique(return_inverse=True)[1]
    deviations = torch.bincount(index, gains - gains.mean())
    error = (deviations.square().sum() + (_UNSEEN_MISTAKE / columns) ** 2).sqrt()
    return bool(gains.sum() > STANDARD_ERRORS * error)


def select_method(
    losses: Mapping[str, Tensor], allowed: Collection[str], groups: Tensor, columns: int
) -> Selection:
    """The best of the `allowed` methods that clearly beat the reference, or else the reference."""
    reference = REFERENCE if REFERENCE in losses else BASELINE
    means = {name: rows.mean().item() for name, rows in losses.items()}
    beats_map = any(clear_gain(rows, losses[BASELINE], groups, columns) for rows in losses.values())
    better = [name for name in allowed if clear_gain(losses[name], losses[reference], groups, columns)]
    if not better:
        reason = f"No method's out-of-fold NLL on val is lower than that of {reference} by more than noise."
        return Selection(reference, reference, reason, beats_map)
    best = min(better, key=means.__getitem__)
    reason = (
        f"Its out-of-fold NLL on val is {means[best]:.4f}, against {means[reference]:.4f} for {reference}: "
        "the lowest among the methods whose gain is more than noise."
    )
    return Selection(best, reference, reason, beats_map)
