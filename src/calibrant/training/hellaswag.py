"""HellaSwag in completion style: a causal model picks the ending that it finds likeliest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from scipy.stats import binomtest
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from calibrant.core.encoded import Progress, no_progress
from calibrant.core.results import Results
from calibrant.data.questions.hellaswag import Item
from calibrant.metrics import Estimate
from calibrant.models.loading.huggingface import position_limit
from calibrant.models.text.long_text import shortened
from calibrant.models.text.plain_text import PlainText
from calibrant.training.machine import Machine
from calibrant.training.seeds import generator


def sample_items(items: Sequence[Item], count: int | None, seed: int) -> list[Item]:
    """A random subset, in which a smaller count is part of a larger one."""
    return [items[index] for index in generator(seed, "hellaswag").permutation(len(items))[:count]]


def describe_accuracy(items: int, summed: int, normalised: int) -> Results:
    """From counts of right answers, with Wilson's 95% intervals."""

    def estimate(right: int) -> Estimate:
        low, high = binomtest(right, items).proportion_ci(method="wilson")
        return Estimate(value=right / items, low=low, high=high)

    return {"items": items, "accuracy": estimate(summed), "accuracy_normalised": estimate(normalised)}


@torch.no_grad()
def count_right(
    model: Any, tokenizer: Any, items: Sequence[Item], machine: Machine, progress: Progress = no_progress
) -> tuple[int, int]:
    """Items answered rightly by the endings' summed log-probability, and by its mean over their tokens."""
    processes, right = machine.processes, torch.zeros(2, dtype=torch.int64)
    own, limit = items[processes.rank :: processes.count], position_limit(model)
    text = PlainText.for_prompts(tokenizer)
    for done, item in enumerate(own, 1):
        context, endings = tokenise(text.tokenizer_for(item.context, *item.endings), item, limit)
        with machine.autocast():
            losses = ending_losses(model, context, endings, machine.device).cpu()
        lengths = torch.tensor([len(ending) for ending in endings])
        right += torch.stack([losses.argmin(), (losses / lengths).argmin()]) == item.answer
        progress("HellaSwag", done, len(own))
    summed, normalised = processes.total(right).tolist()
    return summed, normalised


def tokenise(tokenizer: Any, item: Item, limit: int | None) -> tuple[list[int], list[list[int]]]:
    """Where an item is too long for the model, the context loses its start."""

    def ids(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    if limit is not None:
        item = replace(item, context=shortened(item.context, limit + 1, ids, "left"))
    context = ids(item.context)
    endings = []
    for ending in item.endings:
        # Some tokenizers add a space to the start of a text, so an ending is best read in its place.
        whole = ids(f"{item.context} {ending}")
        endings.append(whole[len(context) :] if whole[: len(context)] == context else ids(f" {ending}"))
    if tokenizer(item.context, verbose=False)["input_ids"][:1] == [tokenizer.bos_token_id] != context[:1]:
        context = [tokenizer.bos_token_id, *context]
    endings = [ending[:limit] or context[-1:] for ending in endings]
    return context if limit is None else context[-(limit + 1 - max(map(len, endings))) :], endings


def ending_losses(model: Any, context: list[int], endings: list[list[int]], device: torch.device) -> Tensor:
    """−log p(ending | context) for each ending.

    The context runs once, and its keys and values serve all the endings. The output layer, a third of
    GPT-2's work, runs only where a token of an ending is predicted.
    """
    head, rows = model.get_output_embeddings(), len(endings)
    shared = {}
    if len(context) > 1:
        with head.register_forward_pre_hook(lambda _, args: args[0][:, :0]):
            output = model(input_ids=torch.tensor([context[:-1]], device=device), use_cache=True)
        # The cache goes back in under the name that it came out with. A recurrent model reads the context again.
        shared = {name: value for name, value in output.items() if _holds_only_keys_and_values(value)}
    for cache in shared.values():
        cache.batch_repeat_interleave(rows)
    lead = context[-1:] if shared else context
    # Padding on the right needs no mask, because no real token attends to it.
    inputs = pad_sequence([torch.tensor(lead + end[:-1], device=device) for end in endings], batch_first=True)
    lengths = torch.tensor([len(ending) for ending in endings], device=device)
    position = torch.arange(inputs.shape[1], device=device) - (len(lead) - 1)
    scored = (position >= 0) & (position < lengths[:, None])
    with head.register_forward_pre_hook(lambda _, args: args[0][scored][None]):
        logits = model(input_ids=inputs, use_cache=bool(shared), **shared).logits[0]
    targets = torch.tensor([token for ending in endings for token in ending], device=device)
    losses = F.cross_entropy(logits.float(), targets, reduction="none")
    return torch.stack([part.sum() for part in losses.split(lengths.tolist())])


def _holds_only_keys_and_values(value: Any) -> bool:
    plain = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(value) is DynamicCache and all(type(layer) in plain for layer in value.layers)
