"""Any frozen model as a source of features: a classifier, or a text model that has no head."""

from typing import Any

import torch

from calibrant.core.errors import InputError
from calibrant.models.adapters.files import is_adapter_folder
from calibrant.models.loading import hub, huggingface
from calibrant.models.model import Model
from calibrant.models.opening import open_model
from calibrant.models.pooled import HEAD_FILE, Pool, Pooled, backbone_loader, mean_state


def open_embedder(
    model: Any,
    *,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    pool: Pool = mean_state,
    **options: Any,
) -> Model:
    """As `open_model`. Its features are the input of its final linear layer, or its outputs if it has none."""
    options["trust_remote_code"] = trust_remote_code
    model = hub.located(model, options.pop("revision", None))
    if not isinstance(model, str):
        names = [kind.__name__ for kind in type(model).__mro__]
        if huggingface.reads_tokens(model) and not isinstance(model, Pooled) and not _classifies(names):
            model = Pooled(model.get_encoder() if model.config.is_encoder_decoder else model.base_model, pool)
        return open_model(model, tokenizer=tokenizer, **options)
    backbone = None if options.get("adapter") else _load_headless(model, trust_remote_code)
    if backbone is None:
        return open_model(model, tokenizer=tokenizer, **options)
    tokenizer = model if tokenizer is None else tokenizer
    return open_model(Pooled(backbone, pool), tokenizer=tokenizer, read_from=model, **options)


def _classifies(architectures: list[str]) -> bool:
    return any(name.endswith("Classification") and "Token" not in name for name in architectures)


def _load_headless(source: str, trust_remote_code: bool) -> Any | None:
    """The text backbone, or None for whatever `open_model` should open or refuse."""
    if is_adapter_folder(source) or hub.holds(source, HEAD_FILE):
        return None
    if _classifies(huggingface.load_config(source, trust_remote_code=trust_remote_code).architectures or []):
        return None
    if not huggingface.reads_tokens(backbone := load_backbone(source, trust_remote_code)):
        raise InputError(
            f"{source} neither reads text nor has a classification head. Give a model that does."
        )
    return backbone


def load_backbone(source: str, trust_remote_code: bool) -> Any:
    backbone: Any
    with torch.random.fork_rng([]):
        backbone, absent, misfit = huggingface.load_weights(
            source, backbone_loader, trust_remote_code=trust_remote_code
        )
    if missing := [key for key in absent if not key.startswith("pooler.")] + misfit:
        raise InputError(f"{source} holds no weights for {missing[0]}. Check it against its config.json.")
    if absent:
        backbone.pooler = None  # It is never read, and its random weights would spoil the fingerprint.
    return backbone.eval()
