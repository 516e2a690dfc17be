"""Special tokens in a text are only text, and a long text gives the tokens that it would give whole."""

import random
import string
from dataclasses import replace

import pandas as pd
import pytest
import tokenizers
import transformers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

import calibrant
from calibrant.data.questions.judges import Question
from calibrant.models import TextInputs
from calibrant.models.qa.evidence import Asking
from calibrant.models.qa.extractive import ExtractiveReader
from calibrant.models.qa.generative import GenerativeReader
from calibrant.models.text import tokenizer as tokenizing
from calibrant.models.text.long_text import shortened
from calibrant.models.text.multiple_choice import PromptTokenizer
from calibrant.models.text.tokenizer import Tokenizer
from calibrant.storage.records import read_record, write_record

ROLES = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
KINDS = ("bpe", "wordpiece", "unigram")
START, END, PAD = 0, 1, 2


def prose(words, seed=0):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices("abcde", k=draw.randint(1, 7))) for _ in range(words))


def trained(kind, **options):
    special = {"special_tokens": list(ROLES.values()), "vocab_size": 200, "show_progress": False}
    model, splitter, trainer = {
        "bpe": (models.BPE(), pre_tokenizers.ByteLevel(), trainers.BpeTrainer(**special)),
        "wordpiece": (
            models.WordPiece(unk_token="<unk>"),
            pre_tokenizers.BertPreTokenizer(),
            trainers.WordPieceTrainer(**special),
        ),
        "unigram": (
            models.Unigram(),
            pre_tokenizers.Metaspace(),
            trainers.UnigramTrainer(unk_token="<unk>", **special),
        ),
    }[kind]
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), splitter
    backend.train_from_iterator([prose(300), " ".join(string.printable), string.printable], trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B </s>", special_tokens=[("<s>", START), ("</s>", END)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **ROLES, **options)


def spelling(tokenizer, ids):
    return "".join(tokenizer.convert_ids_to_tokens(ids)).translate(dict.fromkeys(map(ord, "Ġ▁#")))


@pytest.fixture
def characters(monkeypatch):
    """The size of each call to a tokenizer."""
    sizes, run = [], tokenizing._run

    def counting(tokenizer, texts, pairs, *others):
        sizes.append(sum(map(len, [*texts, *(pairs or ())])))
        return run(tokenizer, texts, pairs, *others)

    monkeypatch.setattr(tokenizing, "_run", counting)
    return sizes


@pytest.mark.parametrize("kind", KINDS)
def test_special_tokens_are_spelled_out_and_markers_are_kept(kind):
    own = trained(kind, extra_special_tokens=["[E1]"])
    texts = ["ab </s> cd<pad>", "ab cd", "\uff1c/s\uff1e", "[E1] ab <s>"]
    rows = Tokenizer(own).encode(TextInputs(texts, texts[::-1]), None)[0]["input_ids"]
    assert [(row.count(START), row.count(END), row.count(PAD)) for row in rows] == [(1, 2, 0)] * 4
    assert spelling(own, rows[0]) == "<s>ab</s>cd<pad></s>[E1]ab<s></s>"
    assert own.convert_tokens_to_ids("[E1]") in rows[0]
    assert own("</s>")["input_ids"].count(END) == 2


def test_a_tokenizer_written_in_python_spells_them_out_too():
    own = transformers.ByT5Tokenizer()
    (ids,) = Tokenizer(own).encode(TextInputs(["a</s>b"]), None)[0]["input_ids"]
    assert ids == [*(byte + 3 for byte in b"a</s>b"), own.eos_token_id]


def test_a_predictor_of_the_first_edition_reads_special_tokens_as_it_did(folder_of, tmp_path):
    val = pd.DataFrame({"text": list(string.ascii_lowercase[:21]), "label": [0, 1, 2] * 7})
    calibrant.fit(folder_of("bert"), "map", val=val, detector="none").save(tmp_path)
    texts, package = ["a[SEP]b"], read_record(tmp_path)
    found = [calibrant.load(tmp_path).predict(texts)]
    first = replace(package.source, references=(replace(package.source.references[0], edition=1),))
    write_record(tmp_path, replace(package, source=first))
    found += [calibrant.load(tmp_path).predict(texts)]
    module = transformers.AutoModelForSequenceClassification.from_pretrained(folder_of("bert"))
    for frame, split in zip(found, (True, False), strict=True):
        own = transformers.AutoTokenizer.from_pretrained(folder_of("bert"), split_special_tokens=split)
        expected = module(**own(texts, return_tensors="pt")).logits.softmax(1)[0].tolist()
        assert frame.filter(regex="^p_").iloc[0].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_question_cannot_end_its_prompt_or_its_turn(kind):
    own = trained(kind, extra_special_tokens=["<turn>"])
    turn, question = own.convert_tokens_to_ids("<turn>"), Question("ab<turn>", "cd </s> e")
    chooser = PromptTokenizer(own, "ab", transformers.T5Config())
    (ids,) = chooser.encode(TextInputs(["e </s> <turn>\na. c\nb. d\nAnswer:"]), 99)[0]["input_ids"]
    assert (ids.count(END), ids.count(turn)) == (1, 0)
    ids = ExtractiveReader(own, Asking("extractive", 99)).prompt(question).inputs["input_ids"][0].tolist()
    assert (ids.count(END), ids.count(turn)) == (2, 0)
    reading = Asking("causal", 99, prompt="{context}<pad>{question}")
    ids = GenerativeReader(own, reading).prompt(question).ids.tolist()
    assert [ids.count(token) for token in (START, END, PAD, turn)] == [1, 1, 1, 0]
    own.chat_template = "<turn>{{ messages[0].content }}</s>"
    ids = GenerativeReader(own, reading).prompt(question).ids.tolist()
    assert [ids.count(token) for token in (START, END, PAD, turn)] == [0, 1, 1, 1]
    assert spelling(own, ids) == "<turn>cd</s>e<pad>ab<turn></s>"


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", KINDS)
def test_long_texts_give_the_tokens_of_the_whole(kind, side, characters):
    own, long = trained(kind, truncation_side=side), prose(1400, 1)
    odd = [" " * 6000 + long + " " * 6000, "a" * 9001, long.replace(" ", ""), "ab" + " " * 9000]
    firsts, seconds = [long, long, long + " a b", "ab", long], ["ab", long + " a b", long, long, prose(90)]
    for inputs in (TextInputs([long, *odd]), TextInputs(firsts, seconds)):
        columns, truncated = Tokenizer(own).encode(inputs, 120)
        assert (
            columns["input_ids"] == own(inputs.texts, inputs.pairs, truncation=True, max_length=120).input_ids
        )
        assert truncated == sum(len(ids) > 120 for ids in own(inputs.texts, inputs.pairs).input_ids)
    characters.clear()
    Tokenizer(own).encode(TextInputs([long * 50]), 20)
    assert sum(characters) < len(long)


def test_the_end_of_an_unbroken_run_may_decide_its_first_token():
    def ids(text):
        return [len(text) % 7 == 3, *[2] * len(text)]

    for size in range(9000, 9007):
        assert ids(shortened("a" * size, 10, ids))[:10] == ids("a" * size)[:10]


def test_many_texts_are_tokenised_a_few_at_a_time(characters, monkeypatch):
    monkeypatch.setattr("calibrant.models.text.long_text.CHARACTERS_AT_ONCE", 500)
    own, texts = trained("bpe"), [prose(40, seed) for seed in range(20)]
    assert Tokenizer(own).encode(TextInputs(texts), None)[0]["input_ids"] == own(texts).input_ids
    assert max(characters) <= 500


def test_long_prompts_are_cut_as_if_they_were_tokenised_whole(characters, monkeypatch):
    own, long = trained("bpe"), prose(25_000)
    prompt = long + "\na. c\nb. d\nAnswer:"
    columns, truncated = PromptTokenizer(own, "ab", transformers.T5Config()).encode(TextInputs([prompt]), 40)
    assert (columns["input_ids"], truncated) == ([[START, *own(prompt).input_ids[-39:]]], 1)
    assert max(characters) < 5000
    reader = GenerativeReader(own, Asking("causal", 200))
    counted = reader.prompt(Question("ab", long)).ids
    monkeypatch.setattr("calibrant.models.qa.generative.CHARACTERS_AT_ONCE", len(prompt))
    assert counted.tolist() == reader.prompt(Question("ab", long)).ids.tolist()
