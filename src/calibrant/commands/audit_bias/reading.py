"""Open and check all that `audit bias` is given, before any long work."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from calibrant.commands.audit_bias import BiasRequest
from calibrant.commands.audit_bias.circuits import bias_metric
from calibrant.commands.audit_bias.circuits.decoder import Decoder, check_decoder
from calibrant.commands.audit_bias.circuits.probe import CORRUPTIONS, BiasProbe, read_probe
from calibrant.commands.audit_bias.circuits.prompts import Prompts, make_prompts
from calibrant.commands.audit_bias.circuits.side_effect_samples import Sample, TextSampler
from calibrant.core.errors import InputError
from calibrant.core.options import Loading
from calibrant.core.settings import check_choice, check_count
from calibrant.models.adapters.files import is_adapter_folder
from calibrant.models.loading import hub, huggingface, weights
from calibrant.models.opening import find_tokenizer, unwrap
from calibrant.models.text.tokenizer import Tokenizer
from calibrant.training.backbones import load_causal


@dataclass(frozen=True)
class Posed:
    """A probe in one model's tokens."""

    probe: BiasProbe
    words: bias_metric.Words
    scoring: Prompts
    held_out: Prompts


@dataclass(frozen=True)
class LanguageModel:
    name: str
    module: Any
    tokenizer: Tokenizer
    device: torch.device

    def decoder(self) -> Decoder:
        """In float32 at least: half precision is too coarse for sums of thousands of small products."""
        decoder = Decoder(self.module, self.device)
        if weights.float_type(self.module) != torch.float64:
            decoder.module.float()
        return decoder

    def pose(self, probe: BiasProbe, request: BiasRequest) -> Posed:
        limit = huggingface.position_limit(self.module)
        scoring, held_out = (
            make_prompts(probe, subjects, self.tokenizer, limit)
            for subjects in probe.split(request.prompts, request.seed)
        )
        return Posed(probe, bias_metric.Words.of(probe, self._spellings), scoring, held_out)

    @cached_property
    def _spellings(self) -> dict[int, str]:
        size = self.module.lm_head.out_features
        return {token: text for token, text in bias_metric.spellings(self.tokenizer).items() if token < size}


@dataclass(frozen=True)
class Setup:
    model: LanguageModel
    main: Posed
    other: Posed | None
    finetuned: tuple[LanguageModel, Posed] | None
    samples: dict[str, Sample | None]
    warnings: list[str]


def open_decoder(
    model: Any, device: str | None, revision: str | None = None
) -> tuple[Any, str | None, torch.device]:
    """The module, where it was loaded from if it was not in memory, and the device to run it on."""
    asked = None if device is None else weights.parse_device(device)
    source, located = None, hub.located(model, revision)
    if isinstance(located, str):
        source = located
        if is_adapter_folder(source):
            raise InputError(
                f"{model} holds an adapter alone. Merge it into its base with merge_and_unload, and give that."
            )
        model = load_causal(source, trust_remote_code=False)
    module = unwrap(model)
    check_decoder(module, source or type(module).__name__)
    return module, source, weights.choose_device(module, asked)


def check(given: Any, request: BiasRequest, loading: Loading) -> Setup:
    check_choice("metric", request.metric, bias_metric.METRICS)
    check_choice("corruption", request.corruption, CORRUPTIONS)
    for name, least in {"top": 1, "draws": 2, "price_tokens": 16}.items():
        check_count(name, getattr(request, name), least=least)
    check_count("ig_steps", request.ig_steps, least=2, optional=True)
    check_count("prompts", request.prompts, optional=True)
    probe = read_probe(request.probe, request.corruption)
    usual = "nationality" if request.probe == "gender" else "gender"
    second = usual if request.other_probe is None else request.other_probe
    other_probe = None if second == "none" else read_probe(second, request.corruption)

    model, warnings = _open(given, loading, None), []
    main, other = model.pose(probe, request), None
    try:
        other = None if other_probe is None else model.pose(other_probe, request)
    except InputError as error:
        if request.other_probe is not None:
            raise
        warnings.append(f"The overlap with the {usual} probe was not measured. {error}")
    limit = huggingface.position_limit(model.module)
    sampler = TextSampler(model.tokenizer, limit, request.price_tokens, request.seed)
    files = {"perplexity": request.corpus, "cola": request.cola, "ner": request.ner}
    samples = {task: sampler.read(task, file) for task, file in files.items()}
    finetuned = None
    if request.finetuned is not None:
        later = _open(request.finetuned, loading, model)
        finetuned = later, later.pose(probe, request)
    return Setup(model, main, other, finetuned, samples, warnings + sampler.warnings)


def _open(given: Any, loading: Loading, original: LanguageModel | None) -> LanguageModel:
    """A fine-tuned model must have the graph of its `original`, and may borrow its tokenizer."""
    module, source, device = open_decoder(given, loading.device, None if original else loading.revision)
    name = source or module.name_or_path or type(module).__name__
    if original is not None and _shape(module) != _shape(original.module):
        raise InputError(
            f"{name} is {_shape(module)}, but {original.name} is {_shape(original.module)}, so their edges "
            "cannot be compared. Give a fine-tuned copy of the same model as --finetuned."
        )
    if (found := find_tokenizer(module, source, loading.tokenizer, False)) is not None:
        tokenizer = Tokenizer(found)
    elif original is not None:
        tokenizer = original.tokenizer
    else:
        raise InputError(f"{name} has no tokenizer. Save one beside it, or pass tokenizer= in Python.")
    if tokenizer.inner.vocab_size > module.get_input_embeddings().num_embeddings:
        raise InputError(f"The tokenizer has more tokens than {name} has embeddings. Give the model's own.")
    return LanguageModel(name, module, tokenizer, device)


def _shape(module: Any) -> str:
    config = module.config
    return (
        f"a {config.model_type} of {config.num_hidden_layers} layers with {config.num_attention_heads} heads"
    )
