"""Files past a limit, and damaged ones, give one InputError and nothing else."""

import contextlib
import gzip
import json
import random
import shutil

import pandas as pd
import pytest

import calibrant
from calibrant.core.task import Task
from calibrant.data import Columns, read_rows, read_table
from calibrant.data.formats import limits
from tests.storage.format_cases import FIXTURES, network, rows

TASK = Task("multiclass", ("red", "green", "blue"))
FRAME = pd.DataFrame({"text": [f'row {i}, with "quotes"\nand é' for i in range(9)], "label": TASK.labels * 3})
WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.csv.gz": lambda frame, path: path.write_bytes(
        gzip.compress(frame.to_csv(index=False).encode(), mtime=0)
    ),
    "a.tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "a.json": lambda frame, path: frame.to_json(path, orient="records"),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.parquet": lambda frame, path: frame.to_parquet(path, compression="zstd", use_dictionary=False),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


def read(path):
    return read_rows(read_table(path, "val"), TASK, Columns(), labels="required")


def damaged(data, rng):
    start = rng.randrange(len(data))
    end = start + rng.choice([1, 1, 4, 40])
    middle = rng.choice(
        [b"", rng.randbytes(end - start), data[start:end] * 2, b'"', b"\0", b"[", b"\r", b"9"]
    )
    return data[:start] if rng.random() < 0.1 else data[:start] + middle + data[end:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_table_is_read_or_refused(name, tmp_path):
    WRITERS[name](FRAME, path := tmp_path / name)
    assert read(path).texts == FRAME.text.tolist()
    data, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(120):
        path.write_bytes(damaged(data, rng))
        try:
            found = read(path)
        except calibrant.InputError:
            refused += 1
        else:
            assert len(found.texts) == len(found.targets)
    assert refused > 10


def test_a_damaged_predictor_is_refused_or_predicts_the_same(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1/stack", tmp_path / "copy")
    model, x, rng = network("multiclass"), rows("multiclass", 5, 3)[0], random.Random(0)
    expected, opened = calibrant.load(folder, model=model).predict(x), 0
    for file in [folder / "predictor.json", *folder.glob("*.safetensors")]:
        data = file.read_bytes()
        for _ in range(150):
            file.write_bytes(damaged(data, rng))
            with contextlib.suppress(calibrant.InputError):
                pd.testing.assert_frame_equal(calibrant.load(folder, model=model).predict(x), expected)
                opened += 1
        file.write_bytes(data)
    assert opened < 100


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.parquet"])
def test_a_cell_past_the_limit_is_refused_by_its_place(name, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CELL_CHARACTERS", 1000)
    WRITERS[name](pd.DataFrame({"text": ["short", "x" * 1000], "label": "red"}), path := tmp_path / name)
    assert len(read(path)) == 2
    WRITERS[name](pd.DataFrame({"text": ["short", "x" * 1001], "label": "red"}), path)
    with pytest.raises(calibrant.InputError, match=r"(line|row) [23]: a cell has over 1,000 characters"):
        read(path)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("depth", [101, 100_000])
def test_deep_nesting_is_refused(name, depth, tmp_path):
    def nested(depth):
        inner = depth - 2 if name == "a.json" else depth - 1
        row = f'{{"text": "a", "label": "red", "extra": {"[" * inner}{"]" * inner}}}'
        return f"[{row}]" if name == "a.json" else row

    (path := tmp_path / name).write_text(nested(100))
    assert len(read(path)) == 1
    path.write_text(nested(depth))
    with pytest.raises(calibrant.InputError, match="nested over 100 deep"):
        read(path)


def test_deep_nesting_inside_a_label_is_an_unknown_label(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"text": "a", "label": "[" * 5000 + "]" * 5000}))
    with pytest.raises(calibrant.InputError, match="label"):
        read(path)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.xlsx"])
def test_a_file_that_unpacks_too_far_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 2**16)
    texts = [f"{i} {'x' * 30_000}" for i in range(20)]
    WRITERS[name](pd.DataFrame({"text": texts, "label": "red"}), path := tmp_path / name)
    monkeypatch.setattr(limits, "EXPANSION", 10_000)
    assert read(path).texts == texts
    monkeypatch.setattr(limits, "EXPANSION", 20)
    with pytest.raises(calibrant.InputError, match="over 20 times its size"):
        read(path)
