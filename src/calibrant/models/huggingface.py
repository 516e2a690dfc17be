"""Load, describe and save Hugging Face models. transformers is imported only when one is used."""

import json
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from calibrant.core.errors import InputError
from calibrant.core.task import TaskKind
from calibrant.models import weights
from calibrant.models.writing import as_os_error, open_up_weights

_LOADING = threading.RLock()  # transformers keeps its logging and loading state in globals


def is_pretrained(module: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def reads_tokens(module: Any) -> bool:
    return is_pretrained(module) and module.main_input_name == "input_ids"


@contextmanager
def quiet() -> Iterator[None]:
    """Hide transformers' progress bars and load reports, then put its settings back."""
    from transformers.utils import logging

    with _LOADING:
        verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity(logging.CRITICAL)
        if bars:
            logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()


def locate(model: str | Path, what: str = "model", files: str = "config.json and model.safetensors") -> str:
    """A folder's absolute path, or a hub name. What looks like a path is never looked up on the hub."""
    text, path = str(model), Path(model).expanduser()
    if not text.strip():
        raise InputError(f"The {what}'s name is empty. Give a folder or a name on the Hugging Face hub.")
    if path.is_dir():
        return str(path.resolve())
    if path.exists():
        raise InputError(f"{text} is a file. Give the folder that holds {files}.")
    local = isinstance(model, Path) or text.startswith((".", "~")) or text.endswith("/") or path.is_absolute()
    if local or len(path.parts) > 2 or (len(path.parts) == 2 and path.parent.is_dir()):
        raise InputError(f"The {what} folder {text} does not exist. Check the path.")
    return text


def load_classifier(source: str, *, trust_remote_code: bool) -> nn.Module:
    """A text, image or audio classifier, or a text backbone with the pooled head that `finetune` gave it."""
    from calibrant.models import pooled

    is_pooled = (Path(source) / pooled.HEAD_FILE).is_file()
    loader = pooled.backbone_loader if is_pooled else classifier_loader
    module = load_trained(source, loader, "classification", trust_remote_code=trust_remote_code)
    with quiet(), as_input_error(f"the head of {source}"):
        return pooled.PooledClassifier.load(module, Path(source)) if is_pooled else module


def classifier_loader(config: Any) -> str:
    import transformers

    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            return "AutoModelForImageClassification"
        if type(config) in transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING:
            return "AutoModelForAudioClassification"
    return "AutoModelForSequenceClassification"


def load_trained(
    source: str, loader: Callable[[Any], str], task: str, *, trust_remote_code: bool
) -> nn.Module:
    """A model all of whose weights came from the checkpoint. `loader` names the Auto class for a config."""
    module, missing, mismatched = load_weights(source, loader, trust_remote_code=trust_remote_code)
    if missing:
        raise InputError(
            f"{source} has an untrained head: it holds no weights for {', '.join(missing[:4])}, so its "
            f"outputs would be random. Give a model that was fine-tuned for {task}."
        )
    if mismatched:
        raise InputError(
            f"In {source}, the shape of {mismatched[0]} does not match config.json. Check its sizes."
        )
    return module


def load_weights(
    source: str,
    loader: Callable[[Any], str],
    adjust: Callable[[Any], None] = lambda config: None,
    *,
    trust_remote_code: bool,
) -> tuple[nn.Module, list[str], list[str]]:
    """A model, the weights that its checkpoint lacks, and those of another shape. `adjust` edits the config."""
    folder = Path(source)
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise InputError(f"{source} has no config.json. Give a folder written by save_pretrained.")
    if folder.is_dir() and not any(folder.glob("*.safetensors")):
        raise _pickled(f"{source} has no .safetensors weights")
    import transformers

    config = load_config(source, trust_remote_code=trust_remote_code)
    with quiet(), as_input_error(f"the model {source}"):
        adjust(config)
        load = partial(
            getattr(transformers, loader(config)).from_pretrained,
            source,
            config=config,
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        module, report = load()
        if _has_own_adapter(module):  # The report then covers the adapter alone.
            _refuse_random(source, module.state_dict(), load()[0].state_dict())
    return module, sorted(report["missing_keys"]), sorted(key for key, *_ in report["mismatched_keys"])


def load_config(source: str, *, trust_remote_code: bool) -> Any:
    """A model's config, unless loading the model would unpickle a file, or run code that is not trusted."""
    import transformers

    with quiet(), as_input_error(f"the model {source}"):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
        named = _named_weight_files(source, config)
    if pickles := [name for name in named if not name.endswith(".safetensors")]:
        raise _pickled(f"{source} has weights in {pickles[0]}")
    if not trust_remote_code and _names_hub_kernel(config):
        raise _untrusted(f"the model {source}")
    config.output_attentions = False  # With it, a model that uses fused attention cannot be saved.
    return config


def _named_weight_files(source: str, config: Any) -> list[str]:
    """The files that a config, an index or an adapter makes transformers read, even with `use_safetensors`."""
    from transformers.utils import cached_file

    def find(name: str) -> str | None:
        with suppress(OSError):
            return cached_file(source, name)
        return None

    entry = getattr(config, "transformers_weights", None) or "model.safetensors.index.json"
    names = [entry]
    if entry.endswith(".index.json"):
        index = find(entry)
        names = list(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else []
    if find("adapter_config.json") and not find("adapter_model.safetensors"):
        names.append("adapter_model.bin")
    return names


def _names_hub_kernel(config: Any) -> bool:
    """An attention implementation such as "owner/name" is code on the hub, which transformers would run."""
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return "/" in str(config._attn_implementation) or any(map(_names_hub_kernel, filter(None, parts)))


def _pickled(finding: str) -> InputError:
    return InputError(
        f"{finding}, and pickled weights are never loaded because they can run code. If you trust them, load "
        "the model with transformers and call save_pretrained."
    )


def _untrusted(what: str) -> InputError:
    return InputError(
        f"Loading {what} would run code that comes with it. If you trust it, set trust_remote_code."
    )


def _has_own_adapter(module: nn.Module) -> bool:
    """Whether transformers put an adapter on it: by `load_adapter`, or from files beside the model's."""
    return getattr(module, "_hf_peft_config_loaded", False)


def _refuse_random(source: str, first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> None:
    """A weight that differs between two loads came from no file."""
    if random := [key for key, value in first.items() if not torch.equal(value, second[key])]:
        raise InputError(
            f"{source} holds both a model and an adapter, and loading them as one leaves {random[0]} random. "
            "Move the adapter's files to a folder of their own, and give that with --adapter."
        )


def save_weights(module: Any, folder: Path) -> None:
    """Write the config and the weights from a copy, as saving edits the config."""
    if _has_own_adapter(module):
        raise InputError(
            "transformers itself put an adapter on this model, and would save that adapter alone. Save without "
            "the model, or fit again on the base model with the adapter's folder as adapter=."
        )
    pristine: Any = weights.private_copy(module, torch.device("cpu"))
    with quiet(), as_os_error(folder):
        pristine.save_pretrained(folder)
    open_up_weights(folder / "config.json")


def load_tokenizer(source: str, *, trust_remote_code: bool) -> Any | None:
    """The tokenizer kept with a model, or None if it has none."""
    folder = Path(source)
    patterns = ("tokenizer*", "vocab*", "*.model")
    if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in patterns):
        return None
    import transformers

    with quiet(), as_input_error(f"the tokenizer of {source}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    # Without a vocabulary file, transformers builds a tokenizer that knows only its special tokens.
    return tokenizer if len(tokenizer) > len(set(tokenizer.all_special_ids)) + 1 else None


@contextmanager
def as_input_error(what: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, InputError):
        raise
    except Exception as error:  # Each file format and the hub client has error types of its own.
        if "trust_remote_code" in str(error):
            raise _untrusted(what) from error
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise InputError(
            f"Cannot load {what}: {reason}. Give an intact model folder, or the name of a model with "
            "safetensors weights on the Hugging Face hub."
        ) from error


def position_limit(module: Any) -> int | None:
    """The most tokens that the model can take. RoBERTa's positions start after its padding index."""
    for name, part in module.named_modules():
        if name.endswith("position_embeddings") and isinstance(part, nn.Embedding):
            return part.num_embeddings - (0 if part.padding_idx is None else part.padding_idx + 1)
    limit = getattr(module.config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def label_names(config: Any) -> tuple[str, ...] | None:
    names = tuple(str(name) for _, name in sorted(config.id2label.items()))
    return None if all(name == f"LABEL_{index}" for index, name in enumerate(names)) else names


def declared_task(config: Any) -> TaskKind | None:
    kinds: dict[str, TaskKind] = {
        "regression": "regression",
        "single_label_classification": "binary" if config.num_labels <= 2 else "multiclass",
        "multi_label_classification": "binary" if config.num_labels == 1 else "multilabel",
    }
    return kinds.get(getattr(config, "problem_type", None) or "")


def settings(config: Any) -> dict[str, Any]:
    """The config without what says only where it came from."""
    ignored = ("_name_or_path", "architectures", "dtype", "id2label", "label2id")
    return {key: value for key, value in config.to_dict().items() if key not in ignored}


def prepare(private: Any) -> int:
    """Set a private copy up for batches, and return the id to pad with.

    A decoder pools the last token that is not its pad token, and refuses batches if it has none. No real
    token can stand in, since a text may end with it. So the pad id is −1, which is embedded as token 0.
    """
    config = private.config.get_text_config()
    config.use_cache = config.output_hidden_states = config.output_attentions = False
    if not reads_tokens(private):
        return 0
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = -1
    if config.pad_token_id < 0:
        private.get_input_embeddings().register_forward_pre_hook(lambda _, args: args[0].clamp_min(0))
    return int(config.pad_token_id)
