"""`python -m tests.sources.zero_shot.test_zero_shot` writes the fixture if it is missing."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import calibrant
from calibrant.sources import zero_shot
from tests.sources.zero_shot.case import OUTPUTS
from tests.storage.format_cases import numbers
from tests.tiny_models import tiny_classifier, tiny_module, tiny_tokenizer
from tests.training.samples import rows

SAVED = Path(__file__).parent / "saved"
NEW = rows(5, 9)[["text"]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_classifier(tmp_path_factory.mktemp("nli"), labels=OUTPUTS)


def fit(model, val, **options):
    return calibrant.fit(model, "map", val=val, detector="none", **{"prompt": "is {label}"} | options)


def by_pipeline(model, labels, template="is {}", **options):
    pipe = transformers.pipeline("zero-shot-classification", model=str(model), device="cpu")
    found = pipe(list(NEW.text), labels, hypothesis_template=template, **options)
    return [[row["scores"][row["labels"].index(label)] for label in labels] for row in found]


@pytest.mark.parametrize(
    ("kind", "labels"),
    [
        ("multiclass", ["cow", "ant", "bee"]),
        ("binary", ["ant", "bee"]),
        ("multilabel", ["ant", "bee", "cow"]),
        ("binary", ["ant"]),
    ],
)
def test_it_gives_the_scores_of_the_pipeline_and_saves_the_task(model, kind, labels, tmp_path, monkeypatch):
    monkeypatch.setattr(zero_shot, "SHARD_ROWS", 7)
    val = rows(20, kind=kind)
    if len(labels) == 1:
        val["label"] = (val.label == "ant").astype(int)
    fit(model, val, labels=labels).save(tmp_path / "p")
    loaded = calibrant.load(tmp_path / "p")
    assert loaded.task == kind and kind in loaded.source.remarks()[0][0]
    found = loaded.predict(NEW)[[f"p_{label}" for label in labels]]
    np.testing.assert_allclose(found, by_pipeline(model, labels, multi_label=kind == "multilabel"), atol=1e-5)


def test_entailment_may_be_the_first_of_two_outputs(tmp_path):
    model = tiny_classifier(tmp_path, labels=("entailment", "not_entailment"))
    labels = ["ant", "bee", "cow"]
    found = fit(model, rows(20, kind="multilabel"), labels=labels, prompt=None).predict(NEW)
    expected = by_pipeline(model, labels, "This example is {}.", multi_label=True)
    np.testing.assert_allclose(found[[f"p_{label}" for label in labels]], expected, atol=1e-5)


def test_the_hypothesis_may_use_descriptions_and_other_columns(model):
    about = {"ant": "small", "bee": "loud"}
    val = rows(20, kind="binary").assign(part="leg")
    found = fit(model, val, labels=about, prompt="{part} is {description}").predict(NEW.assign(part="eye"))
    np.testing.assert_allclose(
        found[["p_ant", "p_bee"]], by_pipeline(model, ["small", "loud"], "eye is {}"), atol=1e-5
    )


def test_on_pairs_labels_still_rename_the_outputs(model):
    val = rows(20).rename(columns={"text": "premise"}).assign(hypothesis=rows(20, 3).text)
    assert fit(model, val, labels="ant,bee,cow", prompt=None).source.tag == "classifier-source"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "What is it?"}, "with {label} and without {text}"),
        ({"prompt": "{text} is {label}"}, "with {label} and without {text}"),
        ({"max_length": 12}, "over half of the 12 tokens"),
    ],
)
def test_a_hypothesis_that_cannot_work_is_refused(model, options, message):
    with pytest.raises(calibrant.InputError, match=message):
        fit(model, rows(20), labels="ant,bee,cow", **options)


def fixed_model():
    """Its weights come from no random generator, which another version of torch might change."""
    module = tiny_module(labels=OUTPUTS)
    with torch.no_grad():
        for index, (_, weight) in enumerate(sorted(module.named_parameters())):
            weight.copy_(numbers(weight.numel(), index + 1).view_as(weight))
    return {"model": module, "tokenizer": tiny_tokenizer()}


def test_a_saved_predictor_still_predicts_the_same():
    expected = pd.read_json(SAVED / "expected.json")
    found = calibrant.load(SAVED, **fixed_model()).predict(expected[["text"]])
    pd.testing.assert_frame_equal(found[expected.columns], expected, atol=1e-4, check_dtype=False)


if __name__ == "__main__" and not SAVED.exists():
    (predictor := fit(**fixed_model(), val=rows(20), labels="ant,bee,cow")).save(SAVED)
    predictor.predict(NEW).to_json(SAVED / "expected.json", orient="records", double_precision=8)
