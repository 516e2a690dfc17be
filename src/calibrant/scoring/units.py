"""Precision and recall, where the model has to find its units in the rows."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from calibrant.core.results import Results
from calibrant.metrics.bootstrap import Bootstrap, ratio

_RESAMPLES = 1000


def count_units(
    targets: Tensor,
    owners: np.ndarray,
    columns: Mapping[str, Tensor],
    sought: np.ndarray,
    groups: np.ndarray,
    seed: int,
) -> Results:
    """`sought` and `groups` are of rows, into which `owners` points. `kept` is what is left after abstaining."""
    bootstrap, right = Bootstrap(groups, seed, _RESAMPLES), targets[:, 0].numpy() > 0.5

    def share(hits: np.ndarray, among: np.ndarray) -> Results | None:
        if not among.any():
            return None
        draws = ratio(bootstrap.mean(hits.astype(float)), bootstrap.mean(among.astype(float)))
        return dict(bootstrap.share(draws, among.sum()).estimate())

    def counted(chosen: np.ndarray) -> Results:
        found, hits = (np.bincount(owners[one], minlength=len(sought)) for one in (chosen, chosen & right))
        return {"count": found.sum(), "precision": share(hits, found), "recall": share(hits, sought)}

    kept = counted(~columns["abstain"].numpy()) if "abstain" in columns else None
    return {"true": sought.sum(), "found": counted(np.ones_like(right)), "kept": kept}
