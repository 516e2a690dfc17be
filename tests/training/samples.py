"""Small learnable data, and ways to look at a trained folder."""

import json
import random

import pandas as pd
from safetensors.torch import load_file

from calibrant.models import TextInputs, open_model

KEYS = {"ant": "aaaa", "bee": "bbbb", "cow": "cccc"}


def rows(count, seed=0, kind="multiclass"):
    """Filler words around the keys of the row's labels. A regression's target grows with the count of one key."""
    rng, made = random.Random(seed), []
    for _ in range(count):
        names = list(KEYS)[:2] if kind == "binary" else list(KEYS)
        labels = sorted(rng.sample(names, rng.randint(1, 2) if kind == "multilabel" else 1))
        repeats = rng.randint(1, 4) if kind == "regression" else 1
        words = ["".join(rng.choices("uvwxyz", k=rng.randint(2, 4))) for _ in range(rng.randint(2, 4))]
        words += [KEYS["ant"]] * repeats if kind == "regression" else [KEYS[label] for label in labels]
        label = 5000.5 + 100 * repeats if kind == "regression" else ",".join(labels)
        made.append({"text": " ".join(words), "label": label})
    return pd.DataFrame(made)


def prose(words, seed=0):
    """Sentences from a small grammar, in which each word says much about the next."""
    rng, sentences = random.Random(seed), []
    phrases = ["the old cat sat down", "a quick dog ran off", "some birds sang loudly", "my uncle sold fish"]
    for _ in range(words // 10):
        sentences.append(f"{rng.choice(phrases)} and {rng.choice(phrases)} {rng.randint(0, 99)}.\n")
    return "".join(sentences)


def logits_of(folder, texts):
    return open_model(folder).encode(TextInputs(list(texts)), layers=(), cache=False).encoded.logits


def weights_of(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {(file.name, name): tensor for file in files for name, tensor in load_file(file).items()}


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))
