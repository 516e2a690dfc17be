import json
import math
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import calibrant
from calibrant.core.records import RECORD_TYPES
from calibrant.decisions.drift.rule import Drift
from calibrant.storage.records import read_record, write_record
from tests.storage.format_cases import CASES, FIXTURES, members, network, rows

SAVED = sorted(FIXTURES.glob("format-1/*"))


@pytest.mark.parametrize("folder", SAVED, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_a_released_predictor_still_predicts_the_same(folder):
    task = CASES[folder.name][0]
    frame = calibrant.load(folder, model=network(task), member=members(folder.name)).predict(
        rows(task, 5, 3)[0]
    )
    found, expected = (
        json.loads(frame.to_json(orient="records")),
        json.loads((folder / "expected.json").read_text()),
    )
    pd.testing.assert_frame_equal(pd.DataFrame(found)[list(expected[0])], pd.DataFrame(expected), atol=1e-4)


def test_every_kind_of_record_has_a_fixture():
    read_record(SAVED[0])  # imports them all
    indexes = Path(__file__).parents[1].rglob("predictor.json")
    stored = {tag for index in indexes for tag in re.findall(r'"\$record": "(.*?)"', index.read_text())}
    assert {
        tag for tag, kind in RECORD_TYPES.items() if kind.__module__.startswith("calibrant")
    } - stored == set()


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    index = shutil.copytree(SAVED[0], tmp_path / "copy") / "predictor.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 99}))
    with pytest.raises(calibrant.InputError, match="newer calibrant"):
        calibrant.load(index.parent)


def test_a_predictor_of_a_module_in_memory_asks_for_it():
    with pytest.raises(calibrant.InputError, match="model="):
        calibrant.load(SAVED[0])


def test_awkward_values_survive_the_round_trip(tmp_path):
    shared = torch.arange(6.0).view(2, 3)
    usual = {"$tensor": shared.T, "é\n": shared[0]}
    write_record(tmp_path, Drift(usual, mean_confidence=-math.inf))
    again = read_record(tmp_path)
    torch.testing.assert_close(again.usual, usual)
    assert again.mean_confidence == -math.inf
