import json

import pytest
import torch
import transformers

import calibrant
from calibrant import InputError
from calibrant.data.questions.hellaswag import Item, read_hellaswag
from calibrant.training.hellaswag import ending_losses, tokenise
from tests.tiny_models import tiny_config, tiny_language_model, tiny_tokenizer

ITEMS = [Item(f"a man: {n} sits", ("on it.", "under a roof.", "no", f"by {n}"), n % 4) for n in range(9)]


def causal(family, **settings):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(tiny_config(family, **settings)).eval()


def plain_loss(model, context, ending):
    """transformers' own loss, for one whole sequence."""
    labels = torch.tensor([[-100] * len(context) + ending])
    return model(input_ids=torch.tensor([context + ending]), labels=labels).loss.item() * len(ending)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mamba"])
@pytest.mark.parametrize("context", [[5], [5, 9, 7, 20]])
@torch.no_grad()
def test_sharing_the_context_changes_no_loss(family, context):
    model, endings = causal(family), [[6], [8, 9, 10, 11], [12, 6], [30, 31, 32]]
    tokens = []
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: tokens.append(args[0].numel())
    ):
        losses = ending_losses(model, context, endings, torch.device("cpu"))
    assert family == "mamba" or sum(tokens) == len(context) - 1 + 4 * 4
    assert losses.tolist() == pytest.approx([plain_loss(model, context, e) for e in endings], rel=1e-4)


def test_both_formats_give_the_accuracy_of_a_plain_loop(tmp_path):
    official = [
        {"activity_label": "Roof", "ctx": i.context, "endings": i.endings, "label": i.answer} for i in ITEMS
    ]
    (tmp_path / "val.jsonl").write_text("".join(json.dumps(item) + "\n" for item in official))
    export = [line for i in ITEMS for line in (f"Roof: {i.context}", str(i.answer), *i.endings)]
    (tmp_path / "val.txt").write_text("\n".join(export) + "\n")
    assert read_hellaswag(tmp_path / "val.jsonl") == read_hellaswag(tmp_path / "val.txt") == ITEMS

    model, tokenizer = causal("gpt2"), tiny_tokenizer("gpt2")
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "lm")
    right = torch.zeros(2)
    for item in ITEMS:
        endings = [tokenizer.encode(" " + ending) for ending in item.endings]
        losses = torch.tensor([plain_loss(model, tokenizer.encode(item.context), e) for e in endings])
        right += (
            torch.stack([losses.argmin(), (losses / torch.tensor([*map(len, endings)])).argmin()])
            == item.answer
        )
    found = calibrant.hellaswag(tmp_path / "lm", tmp_path / "val.txt", out=tmp_path / "out").results[
        "hellaswag"
    ]
    assert [found[key]["value"] for key in ("accuracy", "accuracy_normalised")] == pytest.approx(
        (right / 9).tolist()
    )
    assert "on 9 items" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


def test_a_long_item_loses_the_start_of_its_context():
    tokenizer = tiny_tokenizer("gpt2")
    context, endings = tokenise(tokenizer, Item("abcdefgh", ("x", "yyy", "z", "w"), 0), limit=6)
    assert (context, endings[1]) == (tokenizer.encode("fgh"), tokenizer.encode(" yyy"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("Roof: a man\n1\nx\ny\n", "line 1.*and 2"),
        ('{"ctx": "a", "endings": []}', "no field 'label'"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "val.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        read_hellaswag(tmp_path / "val.jsonl")


def test_an_encoder_is_refused(tmp_path):
    for part in (causal("bert"), tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    (tmp_path / "val.txt").write_text("Roof: a man\n1\nw\nx\ny\nz\n")
    with pytest.raises(InputError, match="not a causal language model"):
        calibrant.hellaswag(tmp_path, tmp_path / "val.txt")


def test_the_public_export(shared):
    items = read_hellaswag(shared / "data/hellaswag/hellaswag_val_full.txt")
    assert (len(items), items[0].context, items[0].answer) == (10_042, "A man is sitting on a roof. he", 3)


def test_an_encoder_decoder_and_a_classifier_are_refused(tmp_path, backbone):
    (tmp_path / "val.txt").write_text("Roof: a man\n1\nw\nx\ny\nz\n")
    with pytest.raises(InputError, match="not a causal language model"):
        calibrant.hellaswag(tiny_language_model(tmp_path / "t5", "t5"), tmp_path / "val.txt")
    with pytest.raises(InputError, match="cannot be run as a language model"):
        calibrant.hellaswag(backbone("gpt2"), tmp_path / "val.txt")
