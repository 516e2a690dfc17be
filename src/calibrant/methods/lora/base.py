"""What the adapter methods share."""

from calibrant.core.encoded import Inputs, Runner
from calibrant.core.method import Method
from calibrant.models.adapters.lora import adapter_layers, check_rows_first


class AdapterMethod(Method):
    """Refuses, before any long work, an adapter that it cannot perturb."""

    @property
    def splits_rows(self) -> bool:
        """Whether it must tell a batch's rows apart inside the model."""
        return True

    def check(self, runner: Runner, sample: Inputs) -> None:
        with runner.interior(sample) as inside:
            layers = adapter_layers(inside.module)
            if self.splits_rows:
                check_rows_first(inside, layers, sample)
