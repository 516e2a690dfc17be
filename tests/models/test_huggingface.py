"""Hugging Face families against transformers itself, run on one unpadded row at a time."""

import pytest
import torch
import transformers

from calibrant.core.errors import InputError
from calibrant.models import TextInputs, open_model
from tests.models.support import TEXTS, close, noise, rows
from tests.tiny_models import END, MAX_TOKENS, PAD, TEXT_FAMILIES, tiny_module, tiny_tokenizer


@torch.no_grad()
def one_by_one(module, tokenizer, inputs, **options):
    pairs = inputs.pairs or [None] * len(inputs)
    batches = [
        tokenizer(a, b, return_tensors="pt", **options) for a, b in zip(inputs.texts, pairs, strict=True)
    ]
    return [module(**batch, output_hidden_states=True) for batch in batches]


def logits_of(outputs):
    return torch.cat([output.logits for output in outputs])


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_batches_match_transformers_on_single_rows(folder_of, family):
    model = open_model(folder_of(family))
    encoded = model.encode(TEXTS).encoded
    expected = one_by_one(tiny_module(family), tiny_tokenizer(family), TEXTS)
    close(encoded.logits, logits_of(expected))
    close(encoded.design() @ model.head.T, encoded.logits)
    assert tuple(encoded.layers) == model.layer_names == ("embeddings", "1", "2")
    # transformers reports a decoder's last state after the final norm, not as the block left it.
    for depth, name in enumerate(model.layer_names[: 2 if family in ("gpt2", "llama") else 3]):
        close(encoded.layers[name], torch.cat([row.hidden_states[depth].mean(1) for row in expected]))
    assert model.head_dropout == {"distilbert": 0.2, "gpt2": 0, "llama": 0}.get(family, 0.1)
    assert not encoded.logits.is_inference() and not model.head.is_inference()


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_rows_of_different_lengths_share_a_batch(folder_of, family):
    steps = []
    open_model(folder_of(family)).encode(
        TEXTS.take([0, 4, 6]), progress=lambda *step: steps.append(step), what="val"
    )
    assert steps == [("val", 0, 3), ("val", 3, 3)]


def test_vit(folder_of):
    images, model = noise(5, 3, 8, 8), open_model(folder_of("vit"))
    expected = tiny_module("vit")(images, output_hidden_states=True)
    for data in (images, {"pixel_values": images.double(), "index": torch.arange(5)}):
        encoded = model.encode(rows(data)).encoded
        close(encoded.logits, expected.logits)
        close(encoded.layers["1"], expected.hidden_states[1].mean(1))
    assert not model.takes_text and model.tokenizer_fingerprint is None
    with pytest.raises(InputError, match="cannot read texts"):
        model.encode(TEXTS)
    with pytest.raises(InputError, match="takes pixel_values"):
        model.encode(rows({"image": images}))


def test_text_pairs(folder_of):
    pairs = TextInputs(TEXTS.texts, TEXTS.texts[::-1])
    expected = logits_of(one_by_one(tiny_module(), tiny_tokenizer(), pairs))
    close(open_model(folder_of("bert")).encode(pairs).encoded.logits, expected)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("pad", [None, END])
def test_an_end_token_inside_the_text_is_not_taken_for_padding(family, pad):
    module, tokenizer = tiny_module(family, pad_token_id=pad), tiny_tokenizer(family)
    texts = TextInputs(
        ["good<|end|>or not", "good<|end|>or so", "good stuff<|end|>", "good stuff[CLS]", "very good!!!"]
    )
    model = open_model(module, tokenizer=tokenizer)
    spelled = one_by_one(module, tiny_tokenizer(family), texts, split_special_tokens=True)
    close(model.encode(texts).encoded.logits, logits_of(spelled))
    tokenizer.pad_token = tokenizer.eos_token
    encoded = model.encode(rows(tokenizer(texts.texts, padding=True, return_tensors="pt"))).encoded
    close(encoded.logits, logits_of(one_by_one(module, tokenizer, texts)))
    close(encoded.design() @ model.head.T, encoded.logits)
    assert not torch.allclose(encoded.logits[0], encoded.logits[1])


@pytest.mark.parametrize("family", TEXT_FAMILIES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_ids_padded_on_either_side_score_as_the_text_does(folder_of, family, side):
    tokenizer = tiny_tokenizer(family)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    padded = tokenizer(TEXTS.texts, padding=True, padding_side=side, return_tensors="pt")
    model = open_model(folder_of(family))
    actual, expected = model.encode(rows(padded)).encoded, model.encode(TEXTS).encoded
    close(actual.logits, expected.logits)
    close(actual.features, expected.features)
    close(actual.layers, expected.layers)


def test_a_model_that_cannot_ignore_padding_is_never_padded():
    module, tokenizer = tiny_module("fnet"), tiny_tokenizer()
    encoded = open_model(module, tokenizer=tokenizer).encode(TEXTS).encoded
    close(encoded.logits, logits_of(one_by_one(module, tokenizer, TEXTS)))


def test_shared_blocks_and_the_cap_on_depths():
    module, tokenizer = tiny_module("albert", num_hidden_layers=24, embedding_size=8), tiny_tokenizer()
    encoded = open_model(module, tokenizer=tokenizer).encode(TEXTS.take([0])).encoded
    assert list(encoded.layers) == ["embeddings", *map(str, range(2, 25, 2))]
    close(encoded.layers["4"], one_by_one(module, tokenizer, TEXTS.take([0]))[0].hidden_states[4].mean(1))


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2"])
def test_long_texts_are_cut_to_what_the_model_supports_and_counted(folder_of, family):
    room = MAX_TOKENS - tiny_tokenizer(family).num_special_tokens_to_add()
    model = open_model(folder_of(family))
    result = model.encode(TextInputs(["a" * room, "a" * (room + 1), "a" * 500]))
    assert (model.max_length, result.truncated) == (MAX_TOKENS, 2)
    close(result.encoded.logits[2], result.encoded.logits[0])


def test_impossible_lengths_are_refused(folder_of):
    with pytest.raises(InputError, match=f"at most {MAX_TOKENS}"):
        open_model(folder_of("roberta"), max_length=MAX_TOKENS + 1)
    with pytest.raises(InputError, match="positive"):
        open_model(folder_of("bert"), max_length=0)
    with pytest.raises(InputError, match="no room"):
        open_model(folder_of("bert"), max_length=2).encode(TEXTS)
    with pytest.raises(InputError, match="Row 1 has 97 tokens"):
        open_model(folder_of("bert")).encode(rows(torch.full((2, MAX_TOKENS + 1), PAD + 9)))


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_empty_and_broken_texts_keep_their_rows(folder_of, family):
    model = open_model(folder_of(family))
    logits = model.encode(TextInputs(["", "cut \ud83d", "cut \ufffd"])).encoded.logits
    assert logits.isfinite().all()
    close(logits[1], logits[2])
    assert model.encode(TextInputs([])).encoded.logits.shape == (0, 3)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 0.03), (torch.bfloat16, 0.2), (torch.float64, 1e-5)]
)
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_any_precision(folder_of, family, dtype, tolerance):
    model = open_model(tiny_module(family).to(dtype), tokenizer=tiny_tokenizer(family))
    encoded = model.encode(TEXTS).encoded
    tensors = [encoded.logits, encoded.features, model.head, *encoded.layers.values()]
    tensors.append(model.dropout_logits(TEXTS, 1, 0))
    assert {t.dtype for t in tensors} == {torch.float64 if dtype == torch.float64 else torch.float32}
    close(encoded.logits.float(), open_model(folder_of(family)).encode(TEXTS).encoded.logits, tolerance)
    close(encoded.design() @ model.head.T, encoded.logits, tolerance)


@pytest.mark.parametrize(
    ("name", "file", "separator"),
    [("goemotions", "goemotions/test.tsv", "\t"), ("banking77", "banking77/test.csv", ",")],
)
def test_reference_models_match_a_plain_loop(shared, name, file, separator):
    lines = (shared / "data" / file).read_text(encoding="utf-8").splitlines()[1:9]
    texts, folder = (
        TextInputs([line.split(separator)[0] for line in lines]),
        shared / "models" / f"{name}-minilm",
    )
    module = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = logits_of(one_by_one(module, transformers.AutoTokenizer.from_pretrained(folder), texts))
    close(open_model(folder).encode(texts).encoded.logits, expected, 1e-4)
