"""A checkpoint is run only as what it was trained to be."""

import json

import pandas as pd
import pytest
import torch
import transformers

import calibrant
from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.models import open_model
from calibrant.models.opening import generates_text
from calibrant.training.backbones import load_causal, load_with_head
from tests.models.support import TEXTS, close, seeded
from tests.tiny_models import (
    VOCABULARY,
    tiny_adapter,
    tiny_classifier,
    tiny_config,
    tiny_language_model,
    tiny_peft,
    tiny_tokenizer,
)

SIGMOID = "torch.nn.modules.activation.Sigmoid"
VAL = pd.DataFrame({"text": [f"text {n}" for n in range(30)], "label": [n % 2 for n in range(30)]})


def saved_as(folder, kind, family="bert", **settings):
    """With the weights of a classifier, whose names another head shares."""
    file = tiny_classifier(folder, family, **settings) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"architectures": [kind]}))
    return folder


@pytest.mark.parametrize(
    "kind", ["BertForTokenClassification", "BertForMultipleChoice", "OwnForTokenClassification"]
)
def test_another_task_is_not_run_as_a_classifier(tmp_path, kind):
    with pytest.raises(InputError, match=rf"\({kind}\), so it cannot be run as a classifier"):
        open_model(saved_as(tmp_path, kind, labels=2))


@pytest.mark.parametrize("kind", ["BertForMaskedLM", "BertForMultiLabelClassification"])
def test_a_stale_or_home_made_class_name_is_no_obstacle(tmp_path, kind, folder_of):
    assert open_model(saved_as(tmp_path, kind)).fingerprint == open_model(folder_of("bert")).fingerprint


def test_a_classifier_is_not_run_as_a_language_model(folder_of):
    with pytest.raises(InputError, match="cannot be run as a language model"):
        load_causal(str(folder_of("gpt2")), trust_remote_code=False)
    with pytest.raises(InputError, match="cannot be run as a language model"):
        open_model(folder_of("gpt2"), letters="AB")


@pytest.mark.parametrize("task_type", ["TOKEN_CLS", None])
def test_a_taggers_adapter_is_refused(tmp_path, folder_of, task_type):
    tagger = transformers.BertForTokenClassification(tiny_config("bert", num_labels=5))
    wrapped = tiny_peft(tagger, task_type=task_type, modules_to_save=["classifier"])
    wrapped.save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(InputError, match="labels each token"):
        open_model(folder_of("bert"), adapter=tmp_path)


def test_an_adapter_may_replace_a_taggers_head(tmp_path, folder_of):
    adapter = tiny_adapter(tmp_path / "adapter", folder_of("bert"))
    tagger = saved_as(tmp_path / "tagger", "BertForTokenClassification")
    assert open_model(tagger, adapter=adapter).fingerprint == open_model(adapter).fingerprint


def test_a_saved_predictor_opens_whatever_its_models_config_names(tmp_path):
    fitted = calibrant.fit(tiny_classifier(tmp_path / "model", labels=2), "temperature", val=VAL)
    fitted.save(tmp_path / "saved")
    saved_as(tmp_path / "model", "BertForTokenClassification", labels=2)
    pd.testing.assert_frame_equal(calibrant.load(tmp_path / "saved").predict(["a"]), fitted.predict(["a"]))


@pytest.mark.parametrize("family", ["t5", "xlnet"])
def test_an_adapter_brings_its_head_under_any_name(tmp_path, family):
    base = tmp_path / "base"
    if family == "t5":
        tiny_language_model(base, "t5")
        head, targets = ["classification_head"], ["q", "v"]
    else:
        config = transformers.XLNetConfig(
            vocab_size=len(VOCABULARY), d_model=16, n_layer=2, n_head=2, d_inner=32
        )
        seeded(lambda: transformers.XLNetLMHeadModel(config)).save_pretrained(base)
        tiny_tokenizer().save_pretrained(base)
        head, targets = ["sequence_summary", "logits_proj"], ["layer_1"]
    module = seeded(
        lambda: transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=5)
    )
    wrapped = tiny_peft(module, target_modules=targets, modules_to_save=head)
    wrapped.save_pretrained(adapter := tmp_path / "adapter", save_embedding_layers=False)
    assert not generates_text(base, adapter, trust_remote_code=False)
    with torch.no_grad():
        expected = module(
            **tiny_tokenizer()(TEXTS.texts[0], return_tensors="pt", return_token_type_ids=family != "t5")
        )
    close(open_model(adapter).encode(TEXTS, cache=False).encoded.logits[:1], expected.logits)


@pytest.mark.parametrize(
    ("settings", "outputs", "task"),
    [
        ({"sbert_ce_default_activation_function": SIGMOID}, 1, "binary"),
        ({"sentence_transformers": {"activation_fn": SIGMOID}, "problem_type": "regression"}, 1, "binary"),
        ({"function_to_apply": "sigmoid"}, 3, "multilabel"),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, 1, None),
    ],
)
def test_a_config_that_names_a_sigmoid_declares_the_task(tmp_path, settings, outputs, task):
    assert open_model(tiny_classifier(tmp_path, labels=outputs, **settings)).declared_task == task


def test_a_sigmoid_beside_the_config_counts_until_the_head_is_replaced(tmp_path):
    folder = tiny_classifier(tmp_path, labels=1, problem_type="regression")
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"activation_fn": SIGMOID}))
    assert calibrant.fit(folder, "temperature", val=VAL).task == "binary"
    module, _ = load_with_head(
        str(folder), Task("regression", ("value",)), "standard", trust_remote_code=False
    )
    assert open_model(module).declared_task == "regression"
