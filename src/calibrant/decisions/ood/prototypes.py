"""The default score: the whitened cosine to the nearest of a bounded number of prototypes."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from calibrant.decisions.ood.scores import Cosine, Whitening, class_means

_BANK_VALUES = 5_000_000  # over all layers: 10 MB to store, and 10 MFLOP for each row scored
_MOST_PROTOTYPES = 2_000
_SKETCH = 192
_ROUNDS = 2
_WHITENING_ROWS = 5_000
_WHITENING_RANK = 96


def fit_prototypes(views: Mapping[str, Tensor], classes: Tensor, seed: int) -> dict[str, Cosine]:
    """Cluster the rows, which must be in random order, and keep each cluster's mean direction at each layer.

    Whitening by the covariance within classes, shrunk by its mean eigenvalue, damps the few directions along
    which ordinary rows vary most.
    """
    count = min(_MOST_PROTOTYPES, _BANK_VALUES // sum(states.shape[1] for states in views.values()))
    clusters = _cluster(views, max(count, 1), seed)
    scorers = {}
    for name, states in views.items():
        unit = F.normalize(states.float())
        _, residuals = class_means(unit[:_WHITENING_ROWS], classes[:_WHITENING_ROWS])
        whitening = Whitening.fit(residuals, shrinkage=1.0, rank=_WHITENING_RANK)
        means, _ = class_means(unit, clusters)
        scorers[name] = Cosine(F.normalize(whitening(means)).half(), whitening)
    return scorers


def _cluster(views: Mapping[str, Tensor], count: int, seed: int) -> Tensor:
    """Each row's cluster, by spherical k-means on a random projection of all the layers side by side."""
    rows = len(next(iter(views.values())))
    if rows <= count:
        return torch.arange(rows)
    generator, sketch = torch.Generator().manual_seed(seed), torch.zeros(rows, _SKETCH)
    for states in views.values():
        centred = F.normalize(states.float() - states.float().mean(0))
        sketch.addmm_(centred, torch.randn(states.shape[1], _SKETCH, generator=generator))
    sketch = F.normalize(sketch)
    centres = sketch[:count]
    for _ in range(_ROUNDS):
        clusters = torch.cat([(chunk @ centres.T).max(1).indices for chunk in sketch.split(256)])
        centres = F.normalize(class_means(sketch, clusters)[0])
    return clusters
