"""SWAG-LoRA: a Gaussian fitted to the adapter's weights at the ends of epochs (Onal et al. 2024)."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from calibrant.models.adapters.posterior import SwagPosterior
from calibrant.training.variants.base import DEFAULT, Variant

MAX_DEVIATIONS = 5


class Moments(nn.Module):
    """A running mean, Welford's sum of squares, and the last deviations from the running mean, newest first."""

    count: Tensor
    mean: Tensor
    squares: Tensor
    recent: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        for name, shape in (("mean", (size,)), ("squares", (size,)), ("recent", (MAX_DEVIATIONS, size))):
            self.register_buffer(name, torch.zeros(shape))

    def add(self, weights: Tensor) -> None:
        self.count += 1
        before = weights - self.mean
        self.mean += before / self.count
        after = weights - self.mean
        self.squares += before * after
        self.recent.copy_(torch.cat([after[None], self.recent[:-1]]))

    @property
    def std(self) -> Tensor:
        return (self.squares / self.count).clamp_min(0).sqrt()

    @property
    def deviations(self) -> Tensor:
        """No more than there have been snapshots."""
        return self.recent[: int(self.count)]


class Swag(Variant):
    """From the run's middle on, each epoch ends in a snapshot. The head is averaged too, but is not uncertain."""

    averages: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._skipped = (self.schedule.steps // self.order.steps_per_epoch - 1) // 2
        self._weights = [weight for weight in self.module.parameters() if weight.requires_grad]
        self._sizes = [weight.numel() for weight in self._weights]
        self._moments = self.module.moments = Moments(sum(self._sizes))

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        epochs, position = divmod(step + 1, self.order.steps_per_epoch)
        if position == 0 and epochs > self._skipped:
            self._moments.add(parameters_to_vector(self._weights))
        if step + 1 == self.schedule.steps:  # so that the last validation scores what is saved
            for weight, mean in zip(self._weights, self._moments.mean.split(self._sizes), strict=True):
                weight.copy_(mean.view_as(weight))

    def finish(self) -> SwagPosterior:
        del self.module.moments
        factors = {
            f"{name}.{factor}": getattr(layer, factor)[DEFAULT].weight
            for name, layer in self.layers.items()
            for factor in ("lora_A", "lora_B")
        }

        def by_matrix(flat: Tensor) -> dict[str, Tensor]:
            parts = dict(zip(self._weights, flat.split(self._sizes, -1), strict=True))
            return {name: parts[weight].unflatten(-1, weight.shape) for name, weight in factors.items()}

        return SwagPosterior(by_matrix(self._moments.std), by_matrix(self._moments.deviations))
