"""What a checkpoint's head was trained for.

Heads for different tasks often share their names and shapes, so weights that load do not make a model right.
"""

from collections.abc import Iterable
from typing import Any

from calibrant.core.errors import InputError
from calibrant.core.task import TaskKind

_CLASSIFIERS = ("SequenceClassification", "ImageClassification", "AudioClassification")
_TASKS = {
    "TokenClassification": "labels each token",
    "FrameClassification": "labels each frame",
    "SemanticSegmentation": "labels each pixel",
    "EntityClassification": "labels a marked entity",
    "EntityPairClassification": "labels a pair of marked entities",
    "SpanClassification": "labels marked spans",
    "MultipleChoice": "ranks the options of a question",
    "QuestionAnswering": "answers questions",
    "NextSentencePrediction": "predicts whether one sentence follows another",
    "ObjectDetection": "finds objects in pictures",
    "XVector": "embeds a speaker's voice",
    "ForCTC": "transcribes speech",
} | dict.fromkeys(_CLASSIFIERS, "classifies whole rows")
_ADAPTER_TASKS = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}


def check_task(name: str, classes: Iterable[str] | None, *, language: bool) -> None:
    """Refuse a model that was saved by one of these `classes`, if it is to do another task than theirs."""
    for saved in classes or ():
        task = next((task for task in _TASKS if task in saved), None)
        if task is not None and (language or task not in _CLASSIFIERS):
            wanted = "a language model" if language else "a classifier"
            advice = "use `calibrant answer`" if task == "QuestionAnswering" else "train one with `finetune`"
            raise InputError(
                f"{name} {_TASKS[task]} ({saved}), so it cannot be run as {wanted}. Give {wanted}"
                f"{'' if language else ' of whole rows, or ' + advice}."
            )


def adapter_classes(config: dict[str, Any]) -> list[str]:
    """PEFT notes the kind of task, or else the class of the base."""
    base = (config.get("auto_mapping") or {}).get("base_model_class")
    return [name for name in (_ADAPTER_TASKS.get(config.get("task_type") or ""), base) if name]


def declared_task(config: Any) -> TaskKind | None:
    """A sigmoid outranks "regression", which transformers itself writes for any model with one output."""
    problem = getattr(config, "problem_type", None) or ""
    if problem != "single_label_classification" and _names_sigmoid(config):
        problem = "multi_label_classification"
    kinds: dict[str, TaskKind] = {
        "regression": "regression",
        "single_label_classification": "binary" if config.num_labels <= 2 else "multiclass",
        "multi_label_classification": "binary" if config.num_labels == 1 else "multilabel",
    }
    return kinds.get(problem)


def _names_sigmoid(config: Any) -> bool:
    """As Sentence Transformers does, now or before version 4, or for the text-classification pipeline."""
    named = (
        (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or getattr(config, "function_to_apply", None)
    )
    return str(named).rpartition(".")[2].lower() == "sigmoid"


def forget_activation(config: Any) -> None:
    """For a model that gets a new head."""
    for name in ("sentence_transformers", "sbert_ce_default_activation_function", "function_to_apply"):
        vars(config).pop(name, None)
