"""A corpus tokenised once, into memory-mapped shards in the cache."""

import hashlib
import json
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from filelock import FileLock

from calibrant.core.cache import TOKENS, cache_folder, grown, mark_used
from calibrant.core.encoded import Progress, no_progress
from calibrant.core.errors import InputError
from calibrant.data.corpus import Corpus
from calibrant.models.loading import hub
from calibrant.models.loading.quiet import quiet
from calibrant.models.loading.writing import as_os_error
from calibrant.models.text.tokenizer import Tokenizer
from calibrant.training.backbones import open_tokenizer

FORMAT = 1
SHARD_TOKENS = 2**26
_INDEX = "tokens.json"
_LEARNING_CHARACTERS = 10**8
_PASSAGES_AT_ONCE = 256


@dataclass(frozen=True)
class Shards:
    """One stream of tokens, cut into `.npy` files of `shard_tokens`. `counts` has each token's frequency."""

    folder: Path
    tokens: int
    shard_tokens: int
    digest: str
    counts: list[int]

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        numbers = range(-(-self.tokens // self.shard_tokens))
        return [np.load(self.folder / f"{number:05}.npy", mmap_mode="r") for number in numbers]

    def read(self, start: int, length: int) -> np.ndarray:
        mark_used(self.folder)  # which keeps it in the cache
        number, offset = divmod(start, self.shard_tokens)
        part = np.array(self._arrays[number][offset : offset + length], dtype=np.int64)
        rest = length - len(part)
        return np.concatenate([part, self.read(start + len(part), rest)]) if rest else part

    def tokenizer(self) -> Any:
        return open_tokenizer(str(self.folder)).inner


def read_shards(folder: Path) -> Shards | None:
    """None if the folder is absent, damaged or in another format, which costs only tokenising again."""
    try:
        index = json.loads((folder / _INDEX).read_text(encoding="utf-8"))
        if index.pop("format") != FORMAT:
            return None
        shards = Shards(folder, **index)
        return shards if sum(map(len, shards._arrays)) == shards.tokens else None
    except (OSError, ValueError, KeyError, TypeError, EOFError):
        return None


def tokenise_corpus(
    corpus: Corpus, tokenizer: str | int, enough: int, progress: Progress = no_progress
) -> Path:
    """The folder of shards. `tokenizer` is a name or folder, or the size of a vocabulary to learn.

    Files are read whole. A stream from the hub is read until it has given `enough` tokens.
    """
    given = None if isinstance(tokenizer, int) else _load_tokenizer(tokenizer)
    limit = None if corpus.files else enough
    settings = [FORMAT, corpus.identity(), tokenizer if given is None else given.settings, limit]
    folder = cache_folder(TOKENS) / hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:32]
    staging = folder.with_suffix(".partial")
    try:
        with FileLock(folder.with_suffix(".lock")), as_os_error(staging):
            if read_shards(folder) is None:
                for stale in (folder, staging):
                    shutil.rmtree(stale, ignore_errors=True)
                staging.mkdir(0o700)
                _write(corpus, given or _learn_tokenizer(corpus, int(tokenizer)), limit, staging, progress)
                staging.replace(folder)
            mark_used(folder)
    except OSError as error:
        raise InputError(
            f"Cannot write tokens to {folder.parent}: {error.strerror or error}. They take two bytes each. "
            "Set CALIBRANT_CACHE to a folder with room."
        ) from error
    grown(math.inf)
    return folder


def _load_tokenizer(name: str) -> Tokenizer:
    found = open_tokenizer(hub.locate(name))
    if found.inner.eos_token_id is None:
        raise InputError(
            f"The tokenizer {name} has no end-of-text token to part documents. Choose one like GPT-2's."
        )
    return found


def _learn_tokenizer(corpus: Corpus, size: int) -> Tokenizer:
    """GPT-2's byte-level BPE, which can spell any text, with merges learned from the start of the corpus."""
    from tokenizers.pre_tokenizers import ByteLevel

    texts, characters = [], 0
    for text, _ in corpus.passages():
        texts.append(text.encode("utf-8", "replace").decode())
        if (characters := characters + len(text)) >= _LEARNING_CHARACTERS:
            break
    with quiet():
        blank = transformers.GPT2Tokenizer()
        options = {"initial_alphabet": ByteLevel.alphabet(), "show_progress": False}
        return Tokenizer(blank.train_new_from_iterator(texts, size, **options))


def _token_runs(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    passages, end = corpus.passages(), tokenizer.inner.eos_token_id
    while batch := list(islice(passages, _PASSAGES_AT_ONCE)):
        texts = [text.encode("utf-8", "replace").decode() for text, _ in batch]
        encoded = tokenizer.inner(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        rows = zip(encoded["input_ids"], batch, strict=True)
        yield np.concatenate([np.array(ids + [end] * last, dtype=np.int64) for ids, (_, last) in rows])


def _write(corpus: Corpus, tokenizer: Tokenizer, limit: int | None, folder: Path, progress: Progress) -> None:
    size = max(tokenizer.inner.get_vocab().values()) + 1
    shard = np.empty(SHARD_TOKENS, np.uint16 if size <= 2**16 else np.uint32)
    counts, digest, total = np.zeros(size, np.int64), hashlib.sha256(), 0
    for run in _token_runs(corpus, tokenizer):
        counts += np.bincount(run, minlength=size)
        digest.update(run.astype("<u4").tobytes())
        while len(run):
            number, filled = divmod(total, SHARD_TOKENS)
            part, run = run[: SHARD_TOKENS - filled], run[SHARD_TOKENS - filled :]
            shard[filled : filled + len(part)] = part
            if (total := total + len(part)) % SHARD_TOKENS == 0:
                np.save(folder / f"{number:05}.npy", shard)
        if limit is not None:
            progress("Tokenising", min(total, limit), limit)
            if total >= limit:
                break
    if total % SHARD_TOKENS:
        np.save(folder / f"{total // SHARD_TOKENS:05}.npy", shard[: total % SHARD_TOKENS])
    tokenizer.save(folder)
    index = {"format": FORMAT, "tokens": total, "shard_tokens": SHARD_TOKENS, "digest": digest.hexdigest()}
    (folder / _INDEX).write_text(json.dumps(index | {"counts": counts.tolist()}), encoding="utf-8")
