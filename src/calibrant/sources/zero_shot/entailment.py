"""Whether a model judges entailment, and whether the user means it to choose among labels of their own."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from calibrant.core.errors import InputError
from calibrant.data.columns import find_text_columns, named_columns
from calibrant.data.targets.vocabulary import Vocabulary
from calibrant.models.loading import hub, huggingface
from calibrant.sources.base import Given, Source
from calibrant.sources.prompts import open_tables, read_labels


def entailment_outputs(names: Sequence[str]) -> tuple[int, int] | None:
    """The outputs for entailment and for its opposite, in a model with such labels."""
    folded = [name.lower() for name in names]
    entails = [index for index, name in enumerate(folded) if name.startswith("entail")]
    if len(entails) != 1 or len(names) not in (2, 3):
        return None
    denies = [index for index, name in enumerate(folded) if name.startswith("contradict")]
    return entails[0], denies[0] if denies else len(names) - 1 if entails[0] == 0 else 0


def is_asked_about_labels(given: Given, kind: type[Source]) -> bool:
    """With a prompt, or with labels of the user's own for single texts. On pairs, labels rename the outputs."""
    if given.prompting.prompt is None and given.reading.labels is None:
        return False
    if entailment_outputs(_output_names(given.model, given.loading.trust_remote_code)) is None:
        return False
    if given.prompting.prompt is not None:
        return True
    labels = list(read_labels(given.reading.labels))
    if entailment_outputs(labels) is not None:
        return False
    with suppress(InputError):  # Rows that cannot be read so are the classifier's to explain.
        val = open_tables(given, kind)["val"]
        columns = named_columns(val, given.reading.columns)
        return find_text_columns(val, columns, (), Vocabulary(labels), None)[1] is None
    return False


def _output_names(model: Any, trust_remote_code: bool) -> Sequence[str]:
    if isinstance(model, str):
        if not hub.holds(model, "config.json"):
            return ()
        config = huggingface.load_config(model, trust_remote_code=trust_remote_code)
    else:
        config = getattr(model, "config", None)
    return (huggingface.label_names(config) or ()) if getattr(config, "id2label", None) else ()
