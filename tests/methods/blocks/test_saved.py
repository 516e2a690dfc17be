"""`python -m tests.methods.blocks.test_saved` writes the fixtures that are missing. Never rewrite a released one."""

from pathlib import Path

import pandas as pd
import pytest

import calibrant
from tests.storage.format_cases import network, rows

FIXTURES = Path(__file__).parent / "format_1"
CASES = {
    "single-pass": ("multiclass", calibrant.SinglePass()),
    "single-pass-sampled": (
        "binary",
        calibrant.SinglePass(curvature="diagonal", predictive="sampled", draws=4),
    ),
    "laplace-blocks": ("regression", calibrant.LaplaceBlocks(draws=4)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_released_predictor_still_predicts_the_same(name):
    task = CASES[name][0]
    frame = calibrant.load(FIXTURES / name, model=network(task)).predict(rows(task, 5, 3)[0])
    expected = pd.read_json(FIXTURES / name / "expected.json", dtype=float)
    pd.testing.assert_frame_equal(frame[list(expected)], expected, atol=1e-4)


if __name__ == "__main__":
    for name, (task, method) in CASES.items():
        if not (folder := FIXTURES / name).exists():
            splits = {"train": rows(task, 24, 1), "val": rows(task, 44, 2)}
            predictor = calibrant.fit(network(task), method, detector="none", **splits)
            predictor.save(folder)
            frame = predictor.predict(rows(task, 5, 3)[0]).select_dtypes("float")
            frame.to_json(folder / "expected.json", orient="records", double_precision=8)
