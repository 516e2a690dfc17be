"""Score any causal language model on HellaSwag."""

import os
import time
from pathlib import Path
from typing import Any

from calibrant.core.encoded import Progress
from calibrant.core.errors import InputError
from calibrant.core.options import Loading
from calibrant.core.results import Results, header, strict
from calibrant.core.settings import check_count
from calibrant.data.questions.hellaswag import read_hellaswag
from calibrant.engine.results import Result
from calibrant.models.loading import hub
from calibrant.models.text.multiple_choice import is_language_model
from calibrant.report import training as page
from calibrant.training.backbones import load_causal, open_tokenizer
from calibrant.training.hellaswag import count_right, describe_accuracy, sample_items
from calibrant.training.machine import Machine


def run_hellaswag(
    model: Any,
    data: Any,
    items: int | None,
    seed: int,
    loading: Loading,
    machine: Machine,
    progress: Progress,
) -> Result:
    start, trust_remote_code = time.perf_counter(), loading.trust_remote_code
    check_count("items", items, optional=True)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"The model is a {type(model).__name__}. Give a Hugging Face name or a folder.")
    source = hub.locate(model if isinstance(model, str) else Path(model), revision=loading.revision)
    chosen = sample_items(read_hellaswag(data), items, seed)
    tokenizer = open_tokenizer(source, trust_remote_code=trust_remote_code)
    module = load_causal(source, trust_remote_code=trust_remote_code).to(machine.device)
    if machine.device.type == "cpu":
        module.float()  # Half precision is slow there, and coarse.
    warnings = []
    if not is_language_model(source, trust_remote_code=trust_remote_code) and module.config.architectures:
        warnings.append(f"{source} was saved as a {module.config.architectures[0]}, not as a language model.")
    scores = describe_accuracy(len(chosen), *count_right(module, tokenizer.inner, chosen, machine, progress))
    plain, normalised = (
        "{value:.1%} ({low:.1%} to {high:.1%})".format(**scores[key])
        for key in ("accuracy", "accuracy_normalised")
    )
    verdict = f"On {len(chosen):,} items, the accuracy is {plain}, or {normalised} normalised by length."
    about: Results = {"model": source, "hellaswag": scores, "verdict": verdict, "warnings": warnings}
    about["seconds"] = {"total": time.perf_counter() - start}
    return Result(page, strict(header("hellaswag", seed) | about))
