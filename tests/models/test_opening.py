"""What is refused, what identifies a model, and that the user's own is never changed."""

import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

from calibrant.core.errors import InputError
from calibrant.models import open_model
from tests.models.support import TEXTS, Wired, close, noise, rows, seeded
from tests.tiny_models import TEXT_FAMILIES, tiny_classifier, tiny_config, tiny_module, tiny_tokenizer


def identity(model):
    return model.fingerprint, model.tokenizer_fingerprint


def test_an_untrained_head_is_refused_quietly(tmp_path, capfd):
    seeded(lambda: transformers.BertModel(tiny_config("bert"))).save_pretrained(tmp_path)
    capfd.readouterr()
    verbosity = transformers.logging.get_verbosity()
    with pytest.raises(InputError, match=r"untrained head.*classifier\.bias"):
        open_model(tmp_path)
    assert capfd.readouterr() == ("", "")
    assert transformers.logging.get_verbosity() == verbosity


def test_a_trunk_in_memory_is_refused():
    with pytest.raises(InputError, match="returns no logits"):
        open_model(tiny_module().bert, tokenizer=tiny_tokenizer()).inspect(TEXTS)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: shutil.rmtree(f), "does not exist"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "Cannot load the model"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "Cannot load the model"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickled weights are never"),
        (lambda f: (f / "tokenizer.json").write_text("{"), "Cannot load the tokenizer"),
        (lambda f: tiny_config("bert", num_labels=5).save_pretrained(f), "does not match config.json"),
        (lambda f: [file.unlink() for file in f.glob("tokenizer*")], "no tokenizer"),
        (
            lambda f: (f / "config.json").write_text(
                '{"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}'
            ),
            "trust_remote_code",
        ),
    ],
)
def test_a_damaged_folder_gets_one_message(folder_of, tmp_path, damage, message):
    folder = shutil.copytree(folder_of("bert"), tmp_path / "model")
    damage(folder)
    with pytest.raises(InputError, match=message):
        open_model(str(folder)).inspect(TEXTS)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("./absent", {}, "does not exist"),
        (__file__, {}, "is a file"),
        (len, {}, "torch.nn.Module"),
        (nn.LazyLinear(2), {}, "lazy"),
        (nn.Identity(), {"device": "gpu"}, "Unknown device"),
        (nn.Identity(), {"device": "cuda:99"}, "not available"),
        (nn.Identity(), {"device": "meta"}, "not available"),
        (nn.Identity(), {"tokenizer": 3}, "tokenizer="),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(InputError, match=message):
        open_model(model, **options)


@pytest.mark.parametrize(
    ("labels", "problem", "names", "task"),
    [
        (2, None, None, None),
        (("no", "yes"), "single_label_classification", ("no", "yes"), "binary"),
        (3, "single_label_classification", None, "multiclass"),
        (tuple("lkjihgfedcba"), "multi_label_classification", tuple("lkjihgfedcba"), "multilabel"),
        (1, "regression", None, "regression"),
    ],
)
def test_labels_and_task_come_from_the_config(tmp_path, labels, problem, names, task):
    model = open_model(tiny_classifier(tmp_path, labels=labels, problem_type=problem))
    assert (model.label_names, model.declared_task, model.source) == (names, task, str(tmp_path))


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, "vit"])
def test_fingerprints_survive_loading_and_saving(folder_of, tmp_path, family):
    tokenizer = None if family == "vit" else tiny_tokenizer(family)
    inputs = rows(noise(2, 3, 8, 8)) if family == "vit" else TEXTS
    in_memory = open_model(tiny_module(family), tokenizer=tokenizer, max_length=20)
    logits = in_memory.encode(inputs).encoded.logits
    in_memory.save(tmp_path)
    reopened = open_model(tmp_path, max_length=20)
    assert identity(in_memory) == identity(reopened) == identity(open_model(folder_of(family)))
    close(reopened.encode(inputs, cache=False).encoded.logits, logits)
    saved = transformers.AutoConfig.from_pretrained(tmp_path)
    assert getattr(saved, "pad_token_id", None) == getattr(tiny_config(family), "pad_token_id", None)
    assert in_memory.source is None


def test_fingerprints_tell_models_apart(folder_of):
    module = transformers.AutoModelForSequenceClassification.from_pretrained(folder_of("bert"))
    before = open_model(module)
    assert identity(before) == identity(open_model(folder_of("bert")))  # found by its name_or_path
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = None
    with torch.no_grad():
        module.classifier.bias[0] += 1e-6
    after = open_model(module, tokenizer=tokenizer)
    assert after.fingerprint != before.fingerprint
    assert after.tokenizer_fingerprint != before.tokenizer_fingerprint
    with pytest.raises(InputError, match="have changed"):
        before.encode(TEXTS)


def test_a_plain_module_needs_no_transformers_and_has_one_fingerprint_in_any_process():
    script = (
        "import sys, torch; from calibrant.models import *; torch.manual_seed(0);"
        "model = open_model(torch.nn.Linear(4, 2));"
        "model.encode(tensor_rows(torch.ones(3, 4), 'val', labelled=None)[0]);"
        "print(model.fingerprint, 'transformers' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.split() == [open_model(seeded(lambda: nn.Linear(4, 2))).fingerprint, "False"]


def test_a_plain_module_cannot_be_saved(tmp_path):
    with pytest.raises(InputError, match="model= to load"):
        open_model(nn.Linear(2, 2)).save(tmp_path)


def snapshot(module):
    return (
        [
            (part.training, len(part._forward_hooks), len(part._forward_pre_hooks))
            for part in module.modules()
        ],
        [(t.tolist(), t.dtype, t.requires_grad) for t in [*module.parameters(), *module.buffers()]],
        torch.get_rng_state().tolist(),
    )


def test_a_transformer_and_its_tokenizer_are_left_as_they_were(tmp_path):
    module, tokenizer = tiny_module("gpt2").train(), tiny_tokenizer("gpt2")
    module.score.eval()
    tokenizer.padding_side = "left"

    def state():
        settings = tokenizer.pad_token, tokenizer.padding_side, tokenizer.backend_tokenizer.to_str()
        return snapshot(module), module.config.to_dict(), settings

    before = state()
    model = open_model(module, tokenizer=tokenizer)
    model.encode(TEXTS)
    model.dropout_logits(TEXTS, 2, 0)
    model.save(tmp_path)
    assert state() == before


def test_a_plain_module_is_left_as_it_was_even_after_a_failure():
    def forward(self, x):
        self.calls += 1
        return self.body(x.mul_(2))

    body = seeded(lambda: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)))
    module = Wired(forward, body=body, calls=nn.Buffer(torch.zeros(())), lock=threading.Lock())
    x, before = noise(6, 4), snapshot(module)
    model = open_model(module)
    logits = model.encode(rows(x)).encoded.logits
    with pytest.raises(InputError, match=r"failed on a batch of \(6, 5\)"):
        model.dropout_logits(rows(noise(6, 5)), 2, 0)
    assert snapshot(module) == before
    assert torch.equal(x, noise(6, 4))
    close(model.encode(rows(x), cache=False).encoded.logits, logits)


def test_calls_from_several_threads(folder_of):
    model = open_model(folder_of("bert"))

    def call(n):
        return model.dropout_logits(TEXTS, 2, 0) if n % 2 else model.encode(TEXTS, cache=False).encoded.logits

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, range(8)))
    assert all(torch.equal(result, call(n)) for n, result in enumerate(results))
