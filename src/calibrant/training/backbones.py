"""Load any Hugging Face text model, under a new head or as a language model."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers

from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.models.adapters.files import is_adapter_folder
from calibrant.models.loading import hub, huggingface, trained_task, weights
from calibrant.models.pooled import PooledClassifier, backbone_loader
from calibrant.models.text.tokenizer import Tokenizer
from calibrant.training.checkpoint import CHECKPOINT

_PROBLEMS = {"regression": "regression", "multilabel": "multi_label_classification"}


def locate_backbone(given: Any, what: str, revision: str | None) -> str:
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            f"Give the {what} as a Hugging Face name or a folder, so that a run can be resumed from it."
        )
    return hub.locate(given, revision=revision)


def load_with_head(source: str, task: Task, head: str, *, trust_remote_code: bool) -> tuple[Any, list[str]]:
    """The model in float32, and the names of its new modules. A head that `source` has is replaced."""
    module: Any
    module, missing, mismatched = huggingface.load_weights(
        source,
        backbone_loader if head == "pooled" else lambda config: "AutoModelForSequenceClassification",
        lambda config: _describe(config, task),
        trust_remote_code=trust_remote_code,
    )
    if not huggingface.reads_tokens(module):
        raise InputError(f"{source} does not read text. Give a text model.")
    if weights.is_quantised(module):
        raise InputError(
            f"{source} is quantised, so it cannot be trained. Give the model that it was made from."
        )
    module.float()  # Of a model with several parts, the text part may have gone by a config of its own.
    if head == "pooled":
        module = PooledClassifier(module)
        new = ["head"]
    else:
        new = [name for name, part in module.named_children() if part is not module.base_model]
        new = [name for name in new if any(True for _ in getattr(module, name).parameters())]
        for part in (part for name in new for part in getattr(module, name).modules()):
            if isinstance(part, torch.nn.Linear):
                torch.nn.init.normal_(part.weight, std=0.02)
                if part.bias is not None:
                    torch.nn.init.zeros_(part.bias)
    for key in sorted(missing + mismatched):
        if key.split(".")[0] not in new and "pooler" not in key:
            raise InputError(f"{source} holds no weights that fit {key}. Check it against its config.json.")
    return module, new


def load_causal(source: str, *, trust_remote_code: bool) -> Any:
    def loader(config: Any) -> str:
        # transformers also loads encoders such as BERT this way, and each token would then see the next.
        masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if (masked or config.is_encoder_decoder) and not getattr(config, "is_decoder", False):
            raise InputError(f"{source} is not a causal language model. Give one such as GPT-2.")
        trained_task.check_task(source, config.architectures, language=True)
        return "AutoModelForCausalLM"

    options = {"trust_remote_code": trust_remote_code}
    return huggingface.load_trained(source, loader, "language modelling", **options).eval()


def open_tokenizer(source: str, *, trust_remote_code: bool = False) -> Tokenizer:
    if is_adapter_folder(source):
        raise InputError(
            f"{source} holds an adapter alone. Give a whole model, such as the --out folder of `finetune --lora`."
        )
    if (Path(source) / CHECKPOINT).is_file() and not (Path(source) / "config.json").is_file():
        raise InputError(f"The run in {source} has not ended. Repeat its command to finish it.")
    found = huggingface.load_tokenizer(source, trust_remote_code=trust_remote_code)
    if found is None:
        raise InputError(f"{source} holds no tokenizer. Save one there with its save_pretrained.")
    return Tokenizer(found)


def _describe(config: Any, task: Task) -> None:
    config.dtype = torch.float32  # which the weights are then loaded in
    trained_task.forget_activation(config)
    config.id2label = dict(enumerate(task.labels))
    config.label2id = {label: index for index, label in enumerate(task.labels)}
    config.problem_type = _PROBLEMS.get(task.kind, "single_label_classification")
    for name in ("activation_function", "hidden_act"):
        if getattr(config, name, None) == "gelu_new":
            setattr(config, name, "gelu_pytorch_tanh")  # the same function, in one kernel instead of eight
