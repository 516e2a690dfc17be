"""A tiny tagger with random weights, and texts labelled with some of what it finds."""

import random
import string

import pandas as pd
import tokenizers
import torch
import transformers

import calibrant
from tests.sources.cases import RULES, Job
from tests.tiny_models import tiny_config

TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
LETTERS = string.ascii_lowercase
VOCABULARY = ("[CLS]", "[PAD]", "[SEP]", "[UNK]", *LETTERS, *(f"##{letter}" for letter in LETTERS), ",", ".")


def tokenizer():
    """WordPiece, with a piece for each letter."""
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "sep", "pad", "unk")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def tagger(tags=TAGS, **settings):
    """The weights are sines, which no version of torch draws differently."""
    model = transformers.BertForTokenClassification(
        tiny_config("bert", id2label=dict(enumerate(tags)), **settings)
    )
    with torch.no_grad():
        for number, (name, weight) in enumerate(sorted(model.named_parameters())):
            if "LayerNorm" not in name:
                steps = torch.arange(weight.numel(), dtype=torch.float64).view_as(weight)
                weight.copy_((20 * (steps.square() + number).sin()).round() / 64)
        model.classifier.bias.copy_(torch.eye(len(tags))[0])
    return model.eval()


def by_letter(tags):
    """A tagger that sees no context. A word gets the nth tag if it starts with the nth letter, and else O."""
    model = tagger(tags)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(float("LayerNorm.weight" in name))
        embeddings = model.get_input_embeddings().weight
        embeddings[:, 0] = 1
        embeddings[4 : 4 + len(tags)] = torch.eye(len(tags), 16)
        model.classifier.weight.copy_(torch.eye(len(tags), 16))
    return model


def saved(folder, model=None):
    (model or tagger()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def texts(count, seed):
    draw = random.Random(seed)

    def word():
        return "".join(draw.choices(LETTERS[:8], k=draw.randint(1, 4))) + draw.choice(["", "", "", ","])

    return [" ".join(word() for _ in range(draw.randint(2, 7))) for _ in range(count)]


def piped(model, rows):
    pipe = transformers.pipeline(
        "ner", model=model, tokenizer=tokenizer(), aggregation_strategy="first", device="cpu"
    )
    return pipe(rows)


def labelled(count, seed, model=None):
    """Of the pipeline's entities, those that hold no "c" are right."""
    rows = texts(count, seed)
    spans = [
        [
            {"start": one["start"], "end": one["end"], "label": one["entity_group"]}
            for one in found
            if "c" not in text[one["start"] : one["end"]]
        ]
        for text, found in zip(rows, piped(model or tagger(), rows), strict=True)
    ]
    return pd.DataFrame({"text": rows, "entities": spans})


def entities(folder):
    test = labelled(60, 1)
    result = calibrant.compare(saved(folder), val=labelled(150, 0), test=test, methods="platt", **RULES)
    return Job(result, test, "entities", exports=False)


CASES = {"entities-source": entities}
