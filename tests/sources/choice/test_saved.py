"""A released predictor for multiple choice with an adapter. `python -m tests.sources.choice.test_saved` wrote it."""

from pathlib import Path

import pandas as pd
import transformers

import calibrant
from tests.sources.choice.questions import questions
from tests.storage.format_cases import numbers
from tests.tiny_models import tiny_config, tiny_peft, tiny_tokenizer

SAVED = Path(__file__).parent / "saved"


def model():
    wrapped = tiny_peft(transformers.AutoModelForCausalLM.from_config(tiny_config("llama")))
    for place, weights in enumerate(wrapped.parameters()):
        weights.data = numbers(weights.numel(), place).view_as(weights)
    return wrapped


def test_it_still_predicts_the_same():
    expected = pd.read_json(SAVED / "expected.json")
    predictor = calibrant.load(SAVED, model=model(), tokenizer=tiny_tokenizer("llama"))
    found = predictor.predict(expected[["question", "options"]])
    assert predictor.task == "multiple-choice"
    pd.testing.assert_frame_equal(found[expected.columns], expected, atol=1e-4, check_dtype=False)
    assert list(predictor.predict(expected[["question", "options"]][:0])) == list(found)


if __name__ == "__main__" and not SAVED.exists():
    options = {"tokenizer": tiny_tokenizer("llama"), "set_coverage": 0.7, "detector": "none"}
    fitted = calibrant.fit(model(), "vector", val=questions(60, 0), **options)
    fitted.save(SAVED)
    rows = questions(5, 1).drop(columns="answer")
    fitted.predict(rows).to_json(SAVED / "expected.json", orient="records", double_precision=8)
