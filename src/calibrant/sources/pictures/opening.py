"""What a model of pictures brings with it, whether it is a name, a folder, an adapter or a module in memory."""

from contextlib import suppress
from typing import Any

from calibrant.core.errors import InputError
from calibrant.data.formats.objects import load_json
from calibrant.models.adapters.files import is_adapter_folder
from calibrant.models.loading import hub, huggingface
from calibrant.models.opening import base_and_adapter
from calibrant.sources.pictures.processor import Processor, find_processor


def config_of(model: Any) -> dict[str, Any]:
    """Empty if it has none. What is wrong with a model is said when it is opened."""
    with suppress(InputError):
        base = _base(model)
        if huggingface.is_pretrained(base):
            return base.config.to_dict() | {"architectures": [type(base).__name__]}
        if isinstance(base, str) and (file := hub.folder_of(base) / "config.json").is_file():
            return config if isinstance(config := load_json(file), dict) else {}
    return {}


def processor_of(model: Any, given: Any) -> Processor:
    """`given` is the user's own, if any."""
    base = _base(model)
    name, place = (
        (base, base) if isinstance(base, str) else (type(base).__name__, getattr(base, "name_or_path", ""))
    )
    return find_processor(
        place if given is None else given, name, grey=config_of(model).get("num_channels") == 1
    )


def backbone_of(model: Any, trust_remote_code: bool) -> Any:
    from calibrant.models.embedding import load_backbone  # It imports transformers.

    if isinstance(model, str):
        return load_backbone(model, trust_remote_code)
    if not huggingface.is_pretrained(model):
        raise InputError(f"The model is a {type(model).__name__}. Give a Hugging Face model of pictures.")
    return model.base_model


def _base(model: Any) -> Any:
    model = hub.located(model)
    if is_adapter_folder(model):
        return base_and_adapter(model, None)[0]
    return model.get_base_model() if hasattr(model, "get_base_model") else model
