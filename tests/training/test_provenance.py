"""A model's folder confirms none of its rows, and yet its trainer's `compare` knows them."""

import os
import shutil
import stat
from pathlib import Path

import pandas as pd
import pytest
import transformers

import calibrant
from calibrant.models import TextInputs
from calibrant.models.loading.provenance import Seen, read_seen
from tests.models.mock_hub import serving
from tests.training.samples import rows

pytestmark = pytest.mark.usefixtures("no_figures")
TRAIN, VAL = rows(32, 10), rows(1, 11)
SEEN = Seen(*(frozenset(TextInputs(list(frame.text)).ids()) for frame in (TRAIN, VAL)))


def finetune(backbone, out, **options):
    calibrant.finetune(backbone(), out=out, train=TRAIN, val=VAL, epochs=1, **options)
    return out


@pytest.fixture(scope="module")
def model(backbone, tmp_path_factory):
    return finetune(backbone, tmp_path_factory.mktemp("trained") / "model", lora=True)


def test_no_file_holds_a_row_or_its_hash(model):
    content = b"".join(file.read_bytes() for file in model.rglob("*") if file.is_file())
    guesses = [*SEEN.trained, *SEEN.selected, *TRAIN.text, TextInputs(list(VAL.text)).digest()[:32]]
    assert not [guess for guess in guesses if guess.encode() in content]
    records = Path(os.environ["CALIBRANT_STATE"], "seen")
    assert os.name == "nt" or stat.S_IMODE(records.stat().st_mode) == 0o700


def test_the_rows_are_known_by_the_weights_alone(model, backbone, tmp_path):
    transformers.AutoModelForSequenceClassification.from_pretrained(model).save_pretrained(
        tmp_path / "sharded", max_shard_size="10KB"
    )
    assert not (tmp_path / "sharded/model.safetensors").exists()
    for place in (model, tmp_path / "sharded", shutil.copytree(model / "adapter", tmp_path / "alone")):
        assert read_seen(place) == SEEN
    assert read_seen(backbone()) == Seen()


def test_compare_knows_them_once_the_model_is_uploaded(model, tmp_path, monkeypatch):
    with serving(monkeypatch, tmp_path) as hub:
        hub.upload("owner/name", model)
        test = pd.concat([rows(12, 3), TRAIN[:3]])
        result = calibrant.compare("owner/name", val=rows(40, 2), test=test, methods="map", detector="none")
    assert result.results["splits"]["test"]["rows"] == 12


def test_the_same_command_tells_another_machine(model, backbone, tmp_path, monkeypatch):
    monkeypatch.setenv("CALIBRANT_STATE", str(tmp_path / "elsewhere"))
    assert read_seen(model) == Seen()
    assert read_seen(finetune(backbone, model, lora=True)) == SEEN


def test_with_nowhere_to_record_them_nothing_is_trained(backbone, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CALIBRANT_STATE", str(tmp_path / "file"))
    with pytest.raises(calibrant.InputError, match="CALIBRANT_STATE"):
        finetune(backbone, tmp_path / "out")
    assert not (tmp_path / "out").exists()
