"""A Gaussian posterior over the latent functions, whether it was found exactly or at a low rank."""

from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.core.records import Record
from calibrant.methods.fusion.kernel import FusionRows, Kernel, squared_distances

_CHUNK = 2048


@dataclass(frozen=True)
class Posterior(Record, tag="fusion-posterior"):
    """With k the prior covariance of a row with the `points`, its mean is kᵀa and its variance falls by kᵀRk.

    `gold` gives each point's fidelity. Each column of the targets has its own a in `weights`, (width, points),
    and its own R in `reduction`, (width, points, points).
    """

    kernel: Kernel
    points: Tensor
    gold: Tensor
    weights: Tensor
    reduction: Tensor

    def cross(self, x: Tensor, gold: bool | Tensor) -> Tensor:
        """k for each row: (rows, points)."""
        flags = torch.as_tensor(gold).expand(len(x))
        return self.kernel.between(squared_distances(x, self.points), flags, self.gold)

    def mean(self, x: Tensor) -> Tensor:
        """The mean of f_gold: (rows, width)."""
        return torch.cat([self.cross(chunk, True) @ self.weights.T for chunk in x.split(_CHUNK)])

    def latent(self, x: Tensor, *, gold: bool = True) -> tuple[Tensor, Tensor]:
        """The mean and variance of f_gold, or of f_cheap: each (rows, width)."""
        means, explained = [], []
        for chunk in x.split(_CHUNK):
            cross = self.cross(chunk, gold)
            means.append(cross @ self.weights.T)
            explained.append(torch.stack([(cross @ r).mul_(cross).sum(1) for r in self.reduction], 1))
        prior = self.kernel.variance(torch.tensor([gold]))
        return torch.cat(means), (prior - torch.cat(explained)).clamp_min(0)

    def left_out(self, rows: FusionRows) -> tuple[Tensor, Tensor]:
        """The mean and variance at gold rows that it has seen, as if it had not seen that row.

        Taking out a row's Laplace term gives v′ = v / (1 − v·p(1 − p)) and μ′ = μ − v′(y − p) (Vehtari et al., 2016).
        """
        mean, variance = self.latent(rows.x)
        probs = mean.sigmoid()
        variance = variance / (1 - variance * probs * (1 - probs)).clamp_min(0.01)
        return mean - variance * (rows.y - probs), variance
