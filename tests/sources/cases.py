"""A small job for each kind of source: its predictor, labelled rows, and what `load` needs."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import calibrant
from tests.commands.answer import toys
from tests.commands.fuse.worlds import table
from tests.sources.choice.questions import questions
from tests.tiny_models import tiny_classifier, tiny_language_model, tiny_module, tiny_tokenizer
from tests.training.samples import rows

RULES = {"min_accuracy": 0.4, "set_coverage": 0.8}


@dataclass
class Job:
    result: Any
    test: pd.DataFrame
    label: str = "label"
    load: dict = field(default_factory=dict)
    exports: bool = True


def scores(folder):
    def drawn(count, seed):
        logits = (
            3 * torch.randn(count, 3, generator=(generator := torch.Generator().manual_seed(seed))).double()
        )
        labels = logits.softmax(1).multinomial(1, generator=generator)[:, 0]
        return pd.DataFrame(logits.numpy(), columns=list("abc")).assign(label=["abc"[i] for i in labels])

    test = drawn(60, 1)
    return Job(
        calibrant.compare(scores="logits", val=drawn(300, 0), test=test, methods="vector", **RULES), test
    )


def classifier(folder):
    model, test = tiny_classifier(folder, labels=("ant", "bee", "cow")), rows(60, 1)
    return Job(
        calibrant.compare(model, val=rows(200), test=test, methods="stack", select="stack", **RULES), test
    )


def tiny_embedder(folder):
    tiny_module(initializer_range=0.1).bert.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def embedder(folder):
    test = rows(60, 1)
    return Job(
        calibrant.compare(tiny_embedder(folder), val=rows(300), test=test, methods="laplace", **RULES), test
    )


def choice(folder):
    model, test = tiny_language_model(folder), questions(60, 1)
    result = calibrant.compare(model, val=questions(120, 0), test=test, methods="temperature", **RULES)
    return Job(result, test, "answer", exports=False)


def answers(folder):
    asked = pd.DataFrame(toys.rows(80, each=2))
    asked["answers"] = calibrant.answer(
        toys.saved(folder), val=asked.assign(answers="w1"), methods="map"
    ).best.predict(asked)["prediction"]
    asked.loc[::3, "answers"] = "something else"
    test = asked[100:].reset_index(drop=True)
    return Job(
        calibrant.answer(folder, val=asked[:100], test=test, min_accuracy=0.4), test, "answers", exports=False
    )


def numbers(folder):
    test = table(60, 2)
    return Job(calibrant.fuse(gold=table(24, 0), cheap=table(50, 1, 0.15), test=test), test)


def model_features(folder):
    test = rows(60, 2)
    return Job(calibrant.fuse(tiny_classifier(folder), gold=rows(24), cheap=rows(40, 1), test=test), test)


CASES = {
    "scores-source": scores,
    "classifier-source": classifier,
    "embedder-source": embedder,
    "choice-source": choice,
    "answers-source": answers,
    "numbers-source": numbers,
    "model-features-source": model_features,
}


def every_case():
    """Those above, and those in each folder's case.py."""
    folders = sorted(path.parent.name for path in Path(__file__).parent.glob("*/case.py"))
    return CASES | {
        tag: job for name in folders for tag, job in import_module(f"tests.sources.{name}.case").CASES.items()
    }
