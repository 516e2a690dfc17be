"""What an ONNX graph needs of a source."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from calibrant.core.encoded import Encoded

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Traced:
    """`run` is traced on `inputs`, whose leading `axes` may have any length.

    The graph is then checked on `others`, of which the source's usual pass gives `expected`.
    """

    run: Callable[[Tensors], Encoded]
    inputs: Tensors
    others: Tensors
    expected: Encoded
    module: nn.Module | None = None
    axes: tuple[str, ...] = ("rows",)
    metadata: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of_table(name: str, values: Tensor, run: Callable[[Tensor], Encoded]) -> "Traced":
        """For one input of five rows of numbers."""
        return Traced(lambda x: run(x[name]), {name: values[:3]}, {name: values}, run(values))
