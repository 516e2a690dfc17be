"""What a variant adds to the training of an adapter."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from calibrant.models.adapters.posterior import AdapterPosterior
from calibrant.training.loop import Schedule
from calibrant.training.supervised import Order

DEFAULT = "default"
"""PEFT's name for a model's only adapter."""


class Variant(ABC):
    """Attached before training to the `module` that is run, which is the PEFT model `adapted` or holds its layers.

    All its state lies in the model's parameters and buffers, so the loop checkpoints and selects it with them.
    """

    averages: ClassVar[bool] = False
    """Whether it averages the epochs, so that the rate stays at its peak and no checkpoint is selected."""

    def __init__(self, module: Any, adapted: Any, schedule: Schedule, order: Order) -> None:
        from peft.tuners.lora import LoraLayer

        self.module, self.adapted, self.schedule, self.order = module, adapted, schedule, order
        self.layers: dict[str, Any] = {
            name: part
            for name, part in adapted.get_base_model().named_modules()
            if isinstance(part, LoraLayer)
        }

    @classmethod
    def peft_settings(cls) -> dict[str, Any]:
        """More arguments of `LoraConfig`."""
        return {}

    def after_step(self, step: int) -> None:  # noqa: B027, as not every variant has work to do here
        """Runs in every process, after the optimiser's step with this number, from 0."""

    @abstractmethod
    def finish(self) -> AdapterPosterior:
        """The posterior. It leaves the model with a plain adapter, which is the posterior's mean."""
