"""Multiple choice: a plain forward pass of each prompt is the oracle."""

import numpy as np
import pytest
import torch
import transformers

import calibrant
from calibrant.core.encoded import Encoded
from calibrant.core.errors import InputError
from calibrant.core.likelihood import ABSENT, Categorical, Options
from calibrant.core.method import Problem
from calibrant.core.prompt import prompt_of
from calibrant.methods.crossfit import cross_fit
from calibrant.methods.registry import ENTRIES
from calibrant.models import TextInputs, open_model
from calibrant.models.text.multiple_choice import PromptTokenizer
from tests.models.support import close, noise
from tests.sources.choice.questions import questions
from tests.tiny_models import (
    VOCABULARY,
    tiny_classifier,
    tiny_config,
    tiny_language_model,
    tiny_peft,
    tiny_tokenizer,
)

LETTERS = ("A", "B", "C", "D")
ROWS = questions(9, 0)
PROMPTS = TextInputs([prompt_of(row.question, row.options, LETTERS) for row in ROWS.itertuples()])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_language_model(tmp_path_factory.mktemp("llama"))


def plain_logits(module, family, prompt):
    """Each character is a token, so a causal model reads the space before the letter."""
    t5 = family == "t5"
    ids = tiny_tokenizer(family)(prompt if t5 else prompt + " ", return_tensors="pt").input_ids
    start = {"decoder_input_ids": torch.tensor([[module.config.decoder_start_token_id]])} if t5 else {}
    with torch.no_grad():
        return module(input_ids=ids, **start).logits[0, -1, [VOCABULARY.index(c) for c in "abcd"]]


@pytest.mark.parametrize(
    ("family", "adapted"), [("gpt2", False), ("llama", True), ("t5", False), ("t5", True)]
)
def test_logits_are_those_of_a_plain_pass(tmp_path, family, adapted):
    folder, adapter = tiny_language_model(tmp_path / "base", family), None
    kind = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    module = kind.from_pretrained(folder).eval()
    if adapted:
        module = tiny_peft(module, target_modules=["lm_head", "q" if family == "t5" else "q_proj"])
        module.save_pretrained(adapter := tmp_path / "adapter")
    model = open_model(folder, adapter=adapter, letters=LETTERS)
    rows = model.encode(PROMPTS, cache=False).encoded
    for row, (prompt, options) in enumerate(zip(PROMPTS.texts, ROWS.options, strict=True)):
        expected, count = plain_logits(module, family, prompt), len(options)
        close(rows.logits[row, :count], expected[:count])
        close(rows.design()[row] @ model.head.T, expected)
        assert (rows.logits[row, count:] == ABSENT).all()

    shapes = []
    with model.interior(PROMPTS) as inside:
        inside.module.lm_head.register_forward_hook(lambda _, args, output: shapes.append(output.shape))
        _, batch = next(inside.batches(PROMPTS))
        inside.logits(batch)
    assert not batch.mask.all()
    assert shapes == [(len(batch), 1, len(VOCABULARY))]


def test_a_letter_is_the_token_that_follows_the_cue_with_its_space():
    pieces = ["Ċ", "Ġ", "A", "B", "n", "s", "w", "e", "r", ":", "ĠA", "ĠB"]
    tokenizer = transformers.GPT2Tokenizer({p: i for i, p in enumerate(pieces)}, [("Ġ", "A"), ("Ġ", "B")])
    reader = PromptTokenizer(tokenizer, "AB", tiny_config("gpt2"))
    assert [pieces[token] for token in reader.option_ids] == ["ĠA", "ĠB"]
    columns, _ = reader.encode(TextInputs([prompt_of("s", ["n", "e"], "AB")]), None)
    assert pieces[columns["input_ids"][0][-1]] == ":"
    with pytest.raises(InputError, match="cannot be told apart"):
        PromptTokenizer(tiny_tokenizer("gpt2"), ["A", "a", "B"], tiny_config("gpt2"))


def test_truncation_takes_the_start_and_never_the_options(llama):
    reader = PromptTokenizer(tiny_tokenizer("t5"), LETTERS, transformers.T5Config())
    columns, cut = reader.encode(TextInputs([prompt_of("x" * 50 + "why", ["p", "q"], LETTERS)]), 23)
    text = "".join(VOCABULARY[token] for token in columns["input_ids"][0]).replace("[UNK]", "\n")
    assert (text, cut) == ("[CLS]why\na. p\nb. q\nanswer:[SEP]", 1)
    with pytest.raises(InputError, match=r"row 1: the options alone take.*--max-length"):
        calibrant.compare(llama, val=questions(30, 0), max_length=12)


def problem_of(width, train):
    """Rows with three options, in `width` columns."""
    head = noise(3, 5, seed=1)

    def split(count, seed):
        features = noise(count, 4, seed=seed)
        logits = Encoded(features, features).design() @ head.T
        targets = torch.multinomial((logits / 2).softmax(1), 1, generator=torch.Generator().manual_seed(seed))
        padded = torch.nn.functional.pad(logits, (0, width - 3), value=ABSENT)
        return Encoded(padded, features, targets=targets[:, 0])

    whole = torch.cat([head, 5 + noise(width - 3, 5)])
    likelihood = Categorical() if width == 3 else Options()
    return Problem(likelihood, split(90, 2), torch.arange(90) % 3, split(90, 3) if train else None, whole)


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("map", 1e-12),
        ("temperature", 1e-9),
        ("vector", 0.03),
        ("dirichlet", 0.03),
        ("bootstrap", 0.03),
        ("stack", 0.03),
    ],
)
def test_an_option_that_no_row_has_changes_little(name, tolerance):
    """Penalties and priors depend on the number of columns, so only some methods agree exactly."""
    narrow, wide = (
        cross_fit(ENTRIES[name].build({}), problem_of(w, train=False)).out_of_fold for w in (3, 4)
    )
    assert (wide.mean[:, 3] == 0).all()
    assert (wide.mean[:, :3] - narrow.mean).abs().mean() < tolerance


def test_gaussian_logits_ignore_absent_options_at_any_temperature():
    mean, variance, draws = noise(5, 3), noise(5, 3, seed=1).square(), noise(8, 4, seed=2)
    pad = torch.nn.functional.pad
    for sharpness in (6e-6, 1.0, 50.0):
        narrow = Categorical().gaussian(mean, variance, sharpness, noise=draws[:, :3])
        wide = Options().gaussian(
            pad(mean, (0, 1), value=ABSENT), pad(variance, (0, 1), value=1e20), sharpness, noise=draws
        )
        close(wide.mean, pad(narrow.mean, (0, 1)), 1e-12)
        close(wide.epistemic, narrow.epistemic, 1e-12)


def test_every_method_gives_absent_options_nothing_and_the_predictor_travels(tmp_path, llama):
    test = questions(12, 3)
    names = [name for name, entry in ENTRIES.items() if entry.default and "multiclass" in entry.tasks]
    result = calibrant.compare(
        llama,
        train=questions(24, 1, (2, 3)),
        val=questions(20, 2, (2, 3)),
        test=test,
        holdout=questions(5, 4),
        methods=[*names, "mc-temperature"],
        config={"mc-dropout": {"rate": 0.1}, "sgld": {"draws": 4}, "sghmc": {"draws": 4}},
        select="stack",
        set_coverage=0.9,
        out=tmp_path / "out",
    )
    assert (result.results["task"], result.results["labels"]) == ("multiple-choice", list(LETTERS))
    assert {entry["status"] for entry in result.results["methods"].values()} == {"ok"}
    offered = np.arange(4) < test.options.map(len).to_numpy()[:, None]
    for name in result.results["methods"]:
        frame = result.predictions(name, "test")
        probs = frame.filter(like="p_").to_numpy()
        assert ((probs > 0) == offered).all(), name
        np.testing.assert_allclose(probs.sum(1), 1)
        assert list(frame["set"].map(len)) == list(offered.sum(1))  # too few holdout rows to rule any out

    result.best.save(tmp_path / "whole", include_model=True)
    again = calibrant.predict(tmp_path / "whole", test.drop(columns="answer")).filter(like="p_")
    np.testing.assert_allclose(again, result.predictions("stack", "test").filter(like="p_"), atol=1e-4)
    scored = calibrant.evaluate(tmp_path / "out", test).results["methods"]["map"]["metrics"]["test"]
    assert scored["nll"]["value"] == pytest.approx(
        result.results["methods"]["map"]["metrics"]["test"]["nll"]["value"]
    )
    with pytest.raises(InputError, match=r"row 1 has 5 options.*--labels"):
        result.best.predict(questions(1, 0, (5,)))


def test_a_classifier_reads_such_a_file_as_it_always_did(tmp_path):
    folder = tiny_classifier(tmp_path, labels=("false", "true"))
    rows = [{"question": f"is it {n}", "passage": "it is so", "answer": n % 2 == 0} for n in range(20)]
    columns = {"text_column": "question", "text_pair_column": "passage"}
    assert calibrant.fit(folder, "map", val=rows, **columns).task == "binary"
    with pytest.raises(InputError, match="cannot be run as a language model"):
        calibrant.fit(folder, "map", val=rows, task="multiple-choice")
