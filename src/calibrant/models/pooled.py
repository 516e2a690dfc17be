"""Any backbone with its last states pooled, alone or under the emotion study's head.

A classifier's folder is the backbone's own, which loads anywhere, with the head's weights in a file beside it.
"""

from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

from calibrant.models.loading.weights import widened

HEAD_FILE = "pooled_head.safetensors"
_WIDTH, _DROPOUT = 256, 0.2


Pool = Callable[[Tensor, Tensor], Tensor]
"""From (rows, tokens, width) states, and (rows, tokens) weights that are 1 at real tokens, to (rows, width)."""


def mean_state(states: Tensor, real: Tensor) -> Tensor:
    return (states * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp_min(1)


class Pooled(PreTrainedModel):
    """Its outputs are the backbone's last states, pooled over the real tokens, and then passed through any `head`.

    `pooling` tells its cached rows from those of another `pool`, so that must be a function or have a plain repr.
    """

    base_model_prefix = "backbone"
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = True  # The backbone has made its choice.

    def __init__(self, backbone: Any, pool: Pool = mean_state) -> None:
        super().__init__(backbone.config)
        self.backbone, self.pool = backbone, pool
        self.head: nn.Module | None = None
        self.pooling = None if pool is mean_state else getattr(pool, "__qualname__", repr(pool))

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> SequenceClassifierOutput:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        states = self.backbone(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        wide = widened(states)  # In half precision, the sum of GPT-2's states overflows.
        real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask != 0).to(wide)
        pooled = self.pool(wide, real)
        outputs = pooled if self.head is None else self.head(pooled.to(states.dtype))
        return SequenceClassifierOutput(logits=outputs)

    def save_pretrained(self, folder: Path, **options: Any) -> None:
        self.backbone.save_pretrained(folder, **options)


class PooledPictures(Pooled):
    """For a backbone of pictures. The places of a feature map count as its tokens."""

    main_input_name = "pixel_values"

    def forward(self, pixel_values: Tensor) -> SequenceClassifierOutput:  # type: ignore[override]
        states = widened(self.backbone(pixel_values=pixel_values)[0])
        states = states.flatten(2).mT if states.ndim == 4 else states
        return SequenceClassifierOutput(logits=self.pool(states, torch.ones_like(states[..., 0])))


class PooledClassifier(Pooled):
    """The mean state, then linear, LeakyReLU, dropout and linear."""

    head: nn.Module

    def __init__(self, backbone: Any) -> None:
        super().__init__(backbone)
        config = backbone.config
        size = getattr(config, "word_embed_proj_dim", None) or config.get_text_config().hidden_size
        layers = OrderedDict(
            hidden=nn.Linear(size, _WIDTH),
            activation=nn.LeakyReLU(),
            dropout=nn.Dropout(_DROPOUT),
            output=nn.Linear(_WIDTH, config.num_labels),
        )
        self.head = nn.Sequential(layers).to(backbone.dtype)

    def save_pretrained(self, folder: Path, **options: Any) -> None:
        super().save_pretrained(folder, **options)
        weights = {name: value.contiguous() for name, value in self.head.state_dict().items()}
        save_file(weights, Path(folder) / HEAD_FILE)

    @classmethod
    def load(cls, backbone: Any, folder: Path) -> Self:
        with torch.random.fork_rng([]):  # The head's first weights are drawn from the global generator.
            model = cls(backbone)
        model.head.load_state_dict(load_file(folder / HEAD_FILE))
        return model.eval()


def backbone_loader(config: Any) -> str:
    """Of a model with an encoder and a decoder, such as T5, the encoder alone."""
    encoder_only = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    return "AutoModelForTextEncoding" if encoder_only else "AutoModel"
