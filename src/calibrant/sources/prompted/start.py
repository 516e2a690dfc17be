"""The keys and values of the prompt's shared start. Importing this imports transformers."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache


class Start(DynamicCache):
    """It keeps what the first pass gives it. Later passes see that before their own tokens, and add nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.frozen = False

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        if not self.frozen:
            return super().update(keys, values, layer, *args, **kwargs)
        kept: Any = self.layers[layer]
        return tuple(
            torch.cat([before.expand(len(own), -1, -1, -1), own], -2)
            for before, own in ((kept.keys, keys), (kept.values, values))
        )
