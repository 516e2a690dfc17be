"""The pass against plain calls of the model, one sequence at a time."""

import pandas as pd
import peft
import pytest
import torch
import transformers

import calibrant
from calibrant.core.options import Loading, Prompting, Reading
from calibrant.sources.base import Given, Run
from calibrant.sources.prompted import Prompted
from tests.tiny_models import END, tiny_adapter, tiny_language_model, tiny_tokenizer

TEXTS = ["a b", "a longer text {label}", "zz", "and one more of them"]
LABELS = ["cat", "car", "cart", "dog"]
CHAT = "<|end|>u:{{ messages[0].content }}<|end|>{% if add_generation_prompt %}a: {% endif %}"
CHARACTERS = tiny_tokenizer("llama")


def ids(text):
    return CHARACTERS(text)["input_ids"]


def opened(model, prompt, labels, frame=None, task=None, **loading):
    frame = pd.DataFrame({"text": TEXTS, "label": labels[0]}) if frame is None else frame
    given = Given(
        model=model,
        data={"val": frame},
        labelled=["val"],
        loading=Loading(**loading),
        reading=Reading(labels=labels, task=task),
        prompting=Prompting(prompt=prompt),
    )
    source = Prompted.start(given)
    return source, source.read(given.opened(Prompted)["val"], "val", "required", given.reading.columns)


def encoded(source, split):
    return source.encode(split, Run(cache=False))[0]


def loaded(folder):
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    return getattr(transformers, name).from_pretrained(folder)


@torch.no_grad()
def next_token(model, prompt, reply):
    if model.config.is_encoder_decoder:
        prompt = torch.tensor([tiny_tokenizer("t5")(prompt)["input_ids"]])
        reply = torch.tensor([[model.config.decoder_start_token_id, *ids(reply)]])
        return model(prompt, decoder_input_ids=reply).logits[0, -1].double().softmax(0)
    return model(torch.tensor([ids(prompt + reply)])).logits[0, -1].double().softmax(0)


def chance(model, prompt, reply):
    return torch.stack([next_token(model, prompt, reply[:i])[ids(c)[0]] for i, c in enumerate(reply)]).prod()


def expected(model, prompt):
    """ "car" is a reply that does not go on as "cart", and "d" tells "dog" from the rest."""
    cat, car, cart, dog = (chance(model, prompt, reply) for reply in ("cat", "car", "cart", "d"))
    return torch.stack([cat, car - cart, cart, dog]).log().log_softmax(0).float()


@pytest.mark.parametrize(
    ("family", "settings", "shares"),
    [
        ("llama", {}, True),
        ("gpt2", {}, True),
        ("t5", {}, False),
        ("mistral", {"sliding_window": 46, "num_key_value_heads": 1}, True),  # The longer rows are beyond it.
        ("bloom", {}, False),  # It takes no mask of ours.
    ],
)
def test_labels_that_share_tokens_get_the_chances_of_plain_calls(family, settings, shares, tmp_path):
    model = loaded(tiny_language_model(tmp_path, family, **settings))
    tokenizer = None if family == "t5" else CHARACTERS
    source, split = opened(str(tmp_path), "{labels}? {text} is:", LABELS, tokenizer=tokenizer)
    gap = "" if family == "t5" else " "
    wanted = torch.stack([expected(model, f"cat, car, cart, dog? {text} is:{gap}") for text in TEXTS])
    torch.testing.assert_close(encoded(source, split).logits.log_softmax(1), wanted, atol=1e-4, rtol=0)
    assert source.prompters[0].shares_start == shares


def chat_model(folder):
    tiny_language_model(folder)
    tokenizer = tiny_tokenizer("llama")
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_the_start_runs_once_and_states_are_those_of_the_text_and_the_answer(tmp_path):
    source, split = opened(chat_model(tmp_path), "x or y? {text}!", ["x", "y"])
    encoded(source, split)
    widths, embeddings = [], source.prompters[0].network.module.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    found, start = encoded(source, split), len(ids("<|end|>u:x or y? "))
    assert max(widths) == len(TEXTS[1]) + len(ids("!<|end|>a: "))
    for row, text in enumerate(TEXTS):
        plain = loaded(tmp_path)(
            torch.tensor([ids(f"<|end|>u:x or y? {text}!<|end|>a: ")]), output_hidden_states=True
        )
        torch.testing.assert_close(found.features[row], plain.hidden_states[-1][0, -1], atol=1e-4, rtol=0)
        x, y = plain.logits[0, -1, ids("xy")]
        torch.testing.assert_close(found.logits[row, 0], y - x, atol=1e-4, rtol=0)
        means = torch.stack(
            [state[0, start : start + len(text)].mean(0) for state in plain.hidden_states[:2]]
        )
        wanted = (means / means.norm(dim=1, keepdim=True)).mean(0)
        torch.testing.assert_close(found.layers["1"][row], wanted, atol=1e-5, rtol=0)
    torch.testing.assert_close(found.design() @ source.head.T, found.logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("prompt", ["{text} is {label}:", "{label} in {text}:"])
def test_each_of_several_labels_is_a_question_of_its_own(family, prompt, tmp_path):
    model = loaded(tiny_language_model(tmp_path, family))
    source, split = opened(str(tmp_path), prompt, LABELS, task="multilabel")
    found, gap = encoded(source, split).logits, "" if family == "t5" else " "
    for column, label in enumerate(LABELS):
        no, yes = next_token(model, prompt.format(text=TEXTS[1], label=label) + gap, "")[ids("ny")]
        assert found[1, column].item() == pytest.approx((yes / no).log().item(), abs=1e-4)


def test_more_labels_than_letters_are_all_told_apart(tmp_path):
    labels = [a + b for a in "abcdef" for b in "abcde"]
    folder = tiny_language_model(tmp_path, max_position_embeddings=256)
    source, split = opened(str(folder), "{labels} {text}:", labels)
    model, prompt = loaded(folder), f"{', '.join(labels)} {TEXTS[0]}: "
    wanted = torch.stack([chance(model, prompt, label) for label in labels]).log().log_softmax(0).float()
    torch.testing.assert_close(encoded(source, split).logits[0].log_softmax(0), wanted, atol=1e-4, rtol=0)


def test_a_long_text_loses_its_own_end_and_special_tokens_stay_text(tmp_path):
    frame = pd.DataFrame({"who": "me", "body": ["abcdefghij" * 5000, "<|end|>{who}"], "label": "x"})
    source, split = opened(chat_model(tmp_path), "{who}: {body}. x or y?", ["x", "y"], frame, max_length=33)
    long, marked = (source.prompters[0].reader.ask(split.inputs.row(row), 33)[0].ids for row in (0, 1))
    assert long == ids("<|end|>u:me: abcdefghijabc. x or y?<|end|>a: ")
    assert marked == [END, *ids("u:me: <|end"), *ids("|>{who}. x or y?"), END, *ids("a: ")]
    assert source.encode(split, Run())[1].truncated == 1


def test_two_cells_cannot_make_a_special_token(tmp_path):
    frame = pd.DataFrame({"a": ["<|e"], "b": ["nd|>"], "label": "x"})
    source, split = opened(chat_model(tmp_path), "x or y? {a}{b}", ["x", "y"], frame)
    assert source.prompters[0].reader.ask(split.inputs.row(0), None)[0].ids.count(END) == 2


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_an_adapter_runs_and_its_methods_start_from_the_same_logits(family, tmp_path):
    base = tiny_language_model(tmp_path / "base", family)
    adapter = tiny_adapter(tmp_path / "adapter", base)
    labels, ending = ["x", "y"], "" if family == "t5" else " "
    source, split = opened(str(base), "x or y? {text}:", labels, adapter=adapter)
    model, found = (
        peft.PeftModel.from_pretrained(loaded(base), adapter).base_model.model,
        encoded(source, split),
    )
    x, y = next_token(model, f"x or y? {TEXTS[0]}:{ending}", "")[ids("xy")]
    assert found.logits[0, 0].item() == pytest.approx((y / x).log().item(), abs=1e-4)
    assert source.obstacle("adapter") is None
    with source.interior(split.inputs) as inside:
        for rows, batch in inside.batches(split.inputs):
            torch.testing.assert_close(inside.logits(batch), found.logits[rows], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("prompt", "labels", "message"),
    [
        ("{labels} {text}", ["cat", "dog", "é", "ü"], "no tokens for|alike"),
        ("{labels} {text}" + " and" * 40, LABELS, "limit is 96"),
        ("{labels} {title}", LABELS, "no column 'title'"),
        ("missing.txt", LABELS, "missing.txt"),
    ],
)
def test_what_cannot_work_is_refused(prompt, labels, message, tmp_path):
    with pytest.raises(calibrant.InputError, match=message):
        opened(str(tiny_language_model(tmp_path)), prompt, labels)
