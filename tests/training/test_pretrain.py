import gzip
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import calibrant
from calibrant import InputError
from calibrant.cli import main
from calibrant.data import corpus as corpora
from calibrant.data.corpus import open_corpus
from calibrant.training import tokens
from calibrant.training.language import Windows
from calibrant.training.presets import PRESETS
from calibrant.training.pretraining import _config
from tests.training.samples import prose, read_json, rows, weights_of


def shards_of(source, enough=0):
    return tokens.read_shards(tokens.tokenise_corpus(open_corpus(source), 300, enough))


def text_of(shards):
    return shards.tokenizer().decode(shards.read(0, shards.tokens))


def test_the_command_line_goes_from_random_weights_to_a_comparison(corpus, tmp_path, capsys):
    def run(*words):
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        assert stop.value.code == 0, capsys.readouterr().err

    item = {"ctx": "the old cat", "endings": ["fish my", "sat down", "off a", "birds old"], "label": 1}
    (tmp_path / "swag.jsonl").write_text(json.dumps(item))
    lm, tuned = tmp_path / "lm", tmp_path / "tuned"
    options = [
        "--tokens",
        12_000,
        "--batch-size",
        2,
        "--eval-every",
        20,
        "--hellaswag",
        tmp_path / "swag.jsonl",
    ]
    run("pretrain", "--corpus", corpus, "--out", lm, *options)
    results = read_json(lm / "results.json")
    assert results["val_loss"] < results["unigram_loss"] - 1
    assert results["hellaswag"]["accuracy"]["value"] == 1
    assert "<svg" in (lm / "report.html").read_text(encoding="utf-8")

    shards = tokens.read_shards(tokens.tokenise_corpus(open_corpus(corpus), 2048, 0))
    windows = Windows(shards, 128, 2**15)
    ids, model = (
        torch.from_numpy(windows.read(windows.val)),
        transformers.AutoModelForCausalLM.from_pretrained(lm),
    )
    loss = torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits.transpose(1, 2), ids[:, 1:])
    assert loss.item() == pytest.approx(results["val_loss"], rel=1e-4)

    for name, seed in (("train", 0), ("val", 1)):
        rows(48, seed).to_csv(tmp_path / f"{name}.csv", index=False)
    run(
        "finetune",
        lm,
        "--train",
        tmp_path / "train.csv",
        "--val",
        tmp_path / "val.csv",
        "--epochs",
        1,
        "--out",
        tuned,
    )
    assert "Kept the weights of step 2" in (tuned / "report.html").read_text(encoding="utf-8")
    assert calibrant.compare(tuned, val=rows(40, 2), methods="temperature").results["labels"] == [
        "ant",
        "bee",
        "cow",
    ]


def test_a_killed_run_resumes_to_the_same_weights(corpus, tmp_path, kill, no_figures, monkeypatch):
    def pretrain(name, **options):
        return calibrant.pretrain(
            corpus=corpus, out=tmp_path / name, tokens=1024, batch_size=2, eval_every=9, **options
        )

    pretrain("whole")
    monkeypatch.setattr(tokens, "_write", None)  # The corpus is tokenised once.
    kill(lambda: pretrain("cut"), 2)
    with pytest.raises(InputError, match="holds a run with seed 0, not 1"):
        pretrain("cut", seed=1)
    pretrain("cut")
    torch.testing.assert_close(weights_of(tmp_path / "cut"), weights_of(tmp_path / "whole"), rtol=0, atol=0)


def test_a_run_inside_its_corpus_folder_is_not_read_as_text(tmp_path, no_figures):
    (tmp_path / "prose.txt").write_text(prose(600))
    options = {"corpus": tmp_path, "out": tmp_path / "lm", "tokens": 128, "width": 8, "batch_size": 1}
    assert calibrant.pretrain(**options).results["runs"] == calibrant.pretrain(**options).results["runs"]


def test_shards_hold_every_document_of_every_format(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "SHARD_TOKENS", 50)
    monkeypatch.setattr(corpora, "_PASSAGE_CHARACTERS", 100)
    (tmp_path / "a.txt").write_bytes(prose(100).replace("\n", "\r\n").encode())
    (tmp_path / "b.jsonl.gz").write_bytes(
        gzip.compress('{"id": 1, "text": "naïve 🙂"}\n{"id": 2, "text": "two"}'.encode())
    )
    (tmp_path / "sub").mkdir()
    pd.DataFrame({"content": ["three"], "url": ["x"]}).to_parquet(tmp_path / "sub" / "c.parquet")
    (tmp_path / "photo.jpg").write_bytes(b"\xff\xd8")
    shards = shards_of(tmp_path)
    assert text_of(shards).split("<|endoftext|>") == [prose(100), "naïve 🙂", "two", "three", ""]
    assert len(list(shards.folder.glob("*.npy"))) > 2 and isinstance(shards._arrays[0], np.memmap)
    assert "photo.jpg" in open_corpus(tmp_path).warnings[0]
    (shards.folder / "00001.npy").write_bytes(b"")
    assert shards_of(tmp_path).digest == shards.digest
    (tmp_path / "a.txt").write_text("changed")
    assert text_of(shards_of(tmp_path)).startswith("changed<|endoftext|>")


def test_fineweb_edu_is_streamed_until_there_is_enough(tmp_path, monkeypatch):
    import datasets

    (tmp_path / "sample" / "10BT").mkdir(parents=True)
    card = "configs:\n- config_name: sample-10BT\n  data_files:\n  - split: train\n    path: sample/10BT/*\n"
    (tmp_path / "README.md").write_text(f"---\n{card}---\n")
    for file in range(2):
        texts = [f"page {file} {row}" for row in range(300)]
        frame = pd.DataFrame(
            {"text": texts, "id": texts, "dump": "CC-MAIN-2013-20", "score": 3.5, "token_count": 4}
        )
        frame.to_parquet(tmp_path / "sample" / "10BT" / f"00{file}_00000.parquet")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(corpora, "_REPOSITORY", str(tmp_path))
    assert text_of(shards_of("fineweb-edu", 10**6)).count("<|endoftext|>") == 600
    some = shards_of("fineweb-edu", 500)
    assert (
        some.tokens >= 500
        and text_of(some).startswith("page 0 0<|endoftext|>")
        and "page 1" not in text_of(some)
    )
    monkeypatch.setattr(corpora, "_SUBSET", "absent")
    with pytest.raises(InputError, match="give their folder as --corpus"):
        shards_of("fineweb-edu")


def test_validation_windows_are_held_out_and_the_unigram_model_is_counted_without_them(corpus):
    shards = shards_of(corpus)
    windows = Windows(shards, 8, 400)
    assert sorted([*windows.train, *windows.val]) == list(range((shards.tokens - 1) // 8))
    held = windows.read(windows.val)[:, 1:].ravel().tolist()
    counts = Counter(shards.read(0, shards.tokens).tolist()) - Counter(held)
    chances = [(counts[token] + 1) / (counts.total() + len(shards.counts)) for token in held]
    assert windows.unigram_loss() == pytest.approx(-np.log(chances).mean())


def test_the_largest_preset_is_gpt2_with_half_its_context():
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(_config(PRESETS["gpt2"], 50257, 50256))
    assert model.num_parameters() == 124_439_808 - 512 * 768


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", "too short", {}, "Give more text"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}', {}, "line 2: column 'text' holds no text"),
        ("a.jsonl", '{"x": "a", "y": "b"}', {}, "--text-column"),
        ("a.bin", "", {}, "No text was found"),
        ("a.txt", "", {"preset": "gpt"}, "Did you mean 'gpt2'"),
        ("a.txt", "", {"tokens": 0}, "tokens is 0"),
    ],
)
def test_bad_input_is_named(tmp_path, name, content, options, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        calibrant.pretrain(corpus=tmp_path, out=tmp_path / "out", **options)


def test_the_size_can_be_chosen_and_idle_flags_are_named(corpus, tmp_path, no_figures):
    settings = {"corpus": corpus, "out": tmp_path / "lm", "tokens": 1, "batch_size": 1, "layers": 1}
    with pytest.raises(InputError, match=r"width is 10.*4 heads"):
        calibrant.pretrain(**settings, width=10)
    warnings = " ".join(calibrant.pretrain(**settings, width=8, hellaswag_items=1).warnings)
    assert "no effect without --hellaswag" in warnings and "no better than counting" in warnings
    config = read_json(tmp_path / "lm/config.json")
    assert (config["n_embd"], config["n_layer"]) == (8, 1)
    (tmp_path / "swag.txt").write_text("Roof: a man\n1\nw\nx\ny\nz\n")
    again = calibrant.pretrain(**settings, width=8, hellaswag=tmp_path / "swag.txt")
    assert "HellaSwag was not scored" in again.warnings[-1]
