"""Put features on the scale that the kernels expect."""

from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.core.privacy import FEWEST_ROWS
from calibrant.core.records import Record

_SAMPLE = 1000


@dataclass(frozen=True)
class Scaling(Record, tag="fusion-scaling"):
    """Standardises each column, and makes the median distance between different rows 1. It reads no label."""

    centre: Tensor
    scale: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return (features.double() - self.centre).div_(self.scale)

    @staticmethod
    def of(features: Tensor, seed: int) -> "Scaling":
        """A column that varies only by rounding gets an infinite scale, and so plays no part.

        So does one that varies in very few rows, as its centre and scale would give their values away.
        """
        spread, centre = torch.std_mean(features.double(), 0, correction=0)
        varies = spread > 4 * torch.finfo(features.dtype).eps * centre.abs()
        varies &= (features != features.median(0).values).sum(0) >= FEWEST_ROWS
        centre, spread = centre * varies, torch.where(varies, spread, torch.inf)
        rows = torch.randperm(len(features), generator=torch.Generator().manual_seed(seed))[:_SAMPLE]
        distances = torch.pdist(Scaling(centre, spread)(features[rows]))
        distances = distances[distances > 0]
        return Scaling(centre, spread * distances.median() if len(distances) else spread)
