import random

import pandas as pd
import pytest

from calibrant.cli import main
from tests.tiny_models import tiny_classifier

WORDS = {
    "negative": ["bad", "dull", "awful"],
    "neutral": ["so-so", "okay"],
    "positive": ["good", "lovely", "fun"],
}


def reviews(count, seed):
    rng = random.Random(seed)
    labels = rng.choices(list(WORDS), k=count)
    texts = [f"{' '.join(rng.choices(WORDS[label], k=3))} {seed}-{row}" for row, label in enumerate(labels)]
    return pd.DataFrame({"text": texts, "label": labels})


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    """A folder with a tiny text classifier and its splits."""
    folder = tmp_path_factory.mktemp("files")
    tiny_classifier(folder / "model")
    for seed, (name, count) in enumerate({"train": 200, "val": 240, "test": 90, "other": 40}.items()):
        reviews(count, seed).to_csv(folder / f"{name}.csv", index=False)
    return folder


@pytest.fixture
def command(capsys):
    """Runs the command line in this process, and returns its status and its two streams."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
