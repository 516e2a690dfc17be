"""Any frozen model as a source of features: a classifier, or a text model that has no head."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers

from calibrant.core.errors import InputError
from calibrant.models import huggingface
from calibrant.models.model import Model
from calibrant.models.opening import open_model
from calibrant.models.pooled import HEAD_FILE, MeanPooled, backbone_loader


def open_embedder(
    model: Any, *, tokenizer: Any = None, trust_remote_code: bool = False, **options: Any
) -> Model:
    """As `open_model`. Its features are the input of its final linear layer, or its outputs if it has none."""
    options["trust_remote_code"] = trust_remote_code
    if not isinstance(model, str | os.PathLike):
        names = [kind.__name__ for kind in type(model).__mro__]
        if huggingface.reads_tokens(model) and not isinstance(model, MeanPooled) and not _classifies(names):
            model = MeanPooled(model.get_encoder() if model.config.is_encoder_decoder else model.base_model)
        return open_model(model, tokenizer=tokenizer, **options)
    source = huggingface.locate(model if isinstance(model, str) else Path(model))
    backbone = None if options.get("adapter") else _load_headless(source, trust_remote_code)
    if backbone is None:
        return open_model(model, tokenizer=tokenizer, **options)
    opened = open_model(MeanPooled(backbone), tokenizer=source if tokenizer is None else tokenizer, **options)
    opened.name = opened.source = source
    return opened


def _classifies(architectures: list[str]) -> bool:
    return any(name.endswith("Classification") and "Token" not in name for name in architectures)


def _load_headless(source: str, trust_remote_code: bool) -> Any | None:
    """The text backbone, or None for whatever `open_model` should open or refuse."""
    folder = Path(source)
    whole = (folder / "config.json").is_file() and any(folder.glob("*.safetensors"))
    if folder.is_dir() and (not whole or (folder / HEAD_FILE).is_file()):
        return None
    with huggingface.quiet(), huggingface.as_input_error(f"the model {source}"), torch.random.fork_rng([]):
        config = huggingface.load_config(source, trust_remote_code=trust_remote_code)
        if _classifies(config.architectures or []):
            return None
        backbone, report = getattr(transformers, backbone_loader(config)).from_pretrained(
            source,
            config=config,
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    if not huggingface.reads_tokens(backbone):
        raise InputError(
            f"{source} neither reads text nor has a classification head. Give a model that does."
        )
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(f"{source} holds no weights for {missing[0]}. Check it against its config.json.")
    if report["missing_keys"]:
        backbone.pooler = None  # It is never read, and its random weights would spoil the fingerprint.
    return backbone.eval()
