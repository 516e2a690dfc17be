"""What a predictor returns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor


@dataclass(frozen=True)
class Prediction:
    """A predictive distribution for each row, in float64.

    `mean` is (rows, width): probabilities, or the expected value for regression, which alone has `variance`.
    The uncertainties are (rows,), summed over columns: entropies in nats, or variances for regression. A
    method with no epistemic part has `None` there, not zero.
    """

    mean: Tensor
    total: Tensor
    epistemic: Tensor | None = None
    variance: Tensor | None = None

    @property
    def aleatoric(self) -> Tensor:
        return self.total if self.epistemic is None else self.total - self.epistemic

    def __len__(self) -> int:
        return len(self.mean)

    def take(self, rows: Tensor | slice) -> "Prediction":
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return Prediction(**{name: part[rows] for name, part in parts.items() if part is not None})

    @staticmethod
    def concat(pieces: Sequence["Prediction"]) -> "Prediction":
        columns = {f.name: [getattr(piece, f.name) for piece in pieces] for f in fields(Prediction)}
        whole = {name: parts for name, parts in columns.items() if all(part is not None for part in parts)}
        return Prediction(**{name: torch.cat(parts) for name, parts in whole.items()})
