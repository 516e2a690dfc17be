"""Open a model that labels each token, and run it for the tags and states of words."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from calibrant.core.errors import InputError, unknown_name
from calibrant.data.formats.conll import parse_tag
from calibrant.models.cache import TensorCache, digest
from calibrant.models.loading import hub, huggingface, weights
from calibrant.models.loading.quiet import quiet
from calibrant.models.opening import choose_max_length, find_tokenizer, unwrap
from calibrant.models.running import batching
from calibrant.models.running.families import Family
from calibrant.models.text.tokenizer import Tokenizer
from calibrant.sources.entities.words import Words, split_words

_CLASS = "ForTokenClassification"
_FEWEST_TOKENS = 8
_DEPTHS = 4


@dataclass(frozen=True)
class Tagging:
    """The words of some texts, one text after another.

    `first` and `mean`, (words, tags), are the probabilities of each word's first piece and their mean over its
    pieces. `states` has the mean state of the pieces, only for the words whose tag is not O.
    """

    words: list[Words]
    first: Tensor
    mean: Tensor
    states: dict[str, Tensor]
    seconds: float
    cached: bool


def is_tagger(model: Any, trust_remote_code: bool) -> bool:
    if not isinstance(model, str):
        return huggingface.reads_tokens(model) and any(
            _CLASS in base.__name__ for base in type(model).__mro__
        )
    if not hub.holds(model, "config.json"):
        return False
    config = huggingface.load_config(model, trust_remote_code=trust_remote_code)
    return any(_CLASS in name for name in config.architectures or ())


class Tagger:
    """It works on a private copy, so the user's model is never changed."""

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        device: str | None = None,
        dtype: str | None = None,
        revision: str | None = None,
        max_length: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        asked = None if device is None else weights.parse_device(device)
        weights.check_dtype(dtype)
        model = hub.located(model, revision)
        self.source = model if isinstance(model, str) else None
        module: Any = unwrap(model) if self.source is None else _load(self.source, trust_remote_code)
        self.name = str(self.source or type(module).__name__)
        if not is_tagger(module, trust_remote_code):
            raise InputError(f"{self.name} does not label each token. Give a model that tags entities.")
        found = find_tokenizer(module, self.source, tokenizer, trust_remote_code)
        if found is None or not getattr(found, "is_fast", False):
            raise InputError(
                f"{self.name} has no tokenizer that maps tokens back to text. Save its fast tokenizer in its "
                "folder, or pass tokenizer=."
            )
        self._tokenizer = Tokenizer(found)
        self.max_length = choose_max_length(module, self.name, self._tokenizer, max_length)
        if self.max_length is not None and self.max_length < _FEWEST_TOKENS:
            raise InputError(f"max_length is {self.max_length}. A tagger needs {_FEWEST_TOKENS} or more.")
        placed = weights.place(module, asked, dtype, from_files=self.source is not None)
        self.dtype, self._device = placed.dtype, placed.device
        self.fingerprint = weights.fingerprint(module)
        self.tokenizer_fingerprint: str | None = self._tokenizer.fingerprint
        self.tags = huggingface.label_names(module.config)
        self.outputs: int = module.config.num_labels
        self._original, self._edits, self._lock = module, weights.edit_count(module), threading.RLock()
        self._module: Any = weights.private_copy(placed.module, self._device)
        self._pad, self._family = huggingface.prepare(self._module), Family(self._module)
        self.width: int = module.config.get_text_config().hidden_size
        self._blocks: int = module.config.get_text_config().num_hidden_layers
        self._settings = digest(
            ["tagger", self.fingerprint, huggingface.settings(module.config), self._tokenizer.settings],
            [self.max_length, weights.float_type(self._module), self._device.type],
        )

    def layers(self, asked: Sequence[str] | None) -> tuple[str, ...]:
        """A depth is named by the number of blocks below it. The usual ones are evenly spaced, up to the last."""
        if asked is None:
            steps = range(1, _DEPTHS + 1)
            return tuple(dict.fromkeys(str(-(-self._blocks * step // _DEPTHS)) for step in steps))
        known = [str(depth) for depth in range(self._blocks + 1)]
        for name in set(map(str, asked)) - set(known):
            raise unknown_name("layer", name, known)
        return tuple(name for name in known if name in map(str, asked))

    def tag(
        self,
        texts: list[str],
        tags: Sequence[str],
        layers: Sequence[str],
        cache: bool,
        advance: Callable[[float], None],
    ) -> Tagging:
        """`advance` is told the share of the work that is done."""
        inside = torch.tensor([parse_tag(tag)[0] != "O" for tag in tags])
        store, keys = TensorCache(self._settings, cache), ["words", *layers]
        key = digest(texts, inside.tolist()) if cache else ""
        with self._lock, torch.inference_mode():
            self._check_unchanged()
            words = [split_words(self._tokenizer, text) for text in texts]
            stored = {name: parts for name in keys if (parts := store.get(digest(key, name))) is not None}
            if not (cached := len(stored) == len(keys)):
                stored = self._run(words, inside, layers, advance)
                for name, parts in stored.items():
                    store.put(digest(key, name), parts)
        states, own = {name: stored[name]["states"] for name in layers}, stored["words"]
        return Tagging(words, own["first"], own["mean"], states, own["seconds"].item(), cached)

    def _run(
        self, words: list[Words], inside: Tensor, layers: Sequence[str], advance: Callable[[float], None]
    ) -> dict[str, dict[str, Tensor]]:
        start, offsets = time.perf_counter(), list(accumulate(map(len, words), initial=0))
        windows = [
            (at, w) for at, one in zip(offsets, words, strict=False) for w in one.windows(self.max_length)
        ]
        rows = batching.TokenRows(
            {"input_ids": [window.ids for _, window in windows]},
            self._pad,
            most_padded=self._family.most_padded,
        )
        first, mean = torch.empty(2, offsets[-1], self.outputs)
        states: dict[int, Tensor] = {}
        budget = batching.CPU_TOKENS if self._device.type == "cpu" else batching.ACCELERATOR_TOKENS
        done = 0
        for chosen in rows.plan(budget):
            batch = rows.batch(chosen).to(self._device, torch.float32)
            self._family.choose_attention(batch.tensors["input_ids"].shape[1])
            with torch.autocast(self._device.type, enabled=False):
                output = self._module(**batch.tensors, output_hidden_states=True, return_dict=True)
            probs = output.logits.float().softmax(-1).cpu()
            hidden = (
                torch.stack([output.hidden_states[int(name)] for name in layers or ["0"]], 2).float().cpu()
            )
            if not (probs.isfinite().all() and hidden.isfinite().all()):
                raise InputError(f"{self.name} gives values that are not finite. Try --dtype float32.")
            for row, number in enumerate(chosen):
                offset, window = windows[number]
                (starts, stops), at = torch.from_numpy(window.pieces).T, offset + window.first
                sums = torch.nn.functional.pad(probs[row].double().cumsum(0), (0, 0, 1, 0))
                first[at : at + len(starts)] = probs[row, starts]
                mean[at : at + len(starts)] = (sums[stops] - sums[starts]) / (stops - starts)[:, None]
                for word in inside[probs[row, starts].argmax(1)].nonzero()[:, 0].tolist():
                    states[at + word] = hidden[row, starts[word] : stops[word]].mean(0)[: len(layers)]
            advance((done := done + len(chosen)) / len(windows))
        kept = (
            torch.stack([states[w] for w in sorted(states)])
            if states
            else torch.empty(0, len(layers), self.width)
        )
        seconds = torch.tensor(time.perf_counter() - start)
        found = {name: {"states": kept[:, index].clone()} for index, name in enumerate(layers)}
        return found | {"words": {"first": first.clone(), "mean": mean.clone(), "seconds": seconds}}

    def _check_unchanged(self) -> None:
        """The private copy shares its weights with a module that the user may go on training."""
        edits = weights.edit_count(self._original)
        if edits != self._edits and weights.fingerprint(self._original) != self.fingerprint:
            raise InputError(
                f"The weights of {self.name} have changed since it was opened. Restore them, or fit again."
            )
        self._edits = edits

    def save(self, folder: Path) -> None:
        with self._lock, quiet():
            self._check_unchanged()
            huggingface.save_weights(self._original, folder)
            self._tokenizer.save(folder)


def _load(source: str, trust_remote_code: bool) -> Any:
    return huggingface.load_trained(
        source, lambda _: f"AutoModel{_CLASS}", "tagging entities", trust_remote_code=trust_remote_code
    )
