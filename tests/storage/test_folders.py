import json

import pytest

from calibrant.core.errors import InputError
from calibrant.storage.folders import MANIFEST, OutputFile, OutputFolder


def write(folder, files):
    with OutputFolder(folder, "demo", ["results.json", "figures"]).replace() as staging:
        for name, text in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text)


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != MANIFEST)
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def test_a_new_output_replaces_the_old_one_and_nothing_else(tmp_path):
    write(tmp_path, {"results.json": "1", "figures/old.svg": "1"})
    (tmp_path / "figures/mine.svg").write_text("mine")
    write(tmp_path, {"results.json": "2", "figures/new.svg": "2"})
    assert contents(tmp_path) == {"results.json": "2", "figures/new.svg": "2", "figures/mine.svg": "mine"}
    with pytest.raises(InputError, match=r"mine\.svg exists"):
        write(tmp_path, {"results.json": "3", "figures/mine.svg": "3"})
    assert contents(tmp_path)["results.json"] == "2"


def test_someone_elses_file_is_refused_before_any_work(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(InputError, match=r"results\.json exists"):
        OutputFolder(tmp_path, "demo", ["results.json"])
    with pytest.raises(InputError, match="is not a folder"):
        OutputFolder(tmp_path / "results.json" / "below", "demo", [])


def test_a_failure_while_writing_leaves_the_old_output(tmp_path):
    write(tmp_path, {"results.json": "1"})
    with pytest.raises(KeyboardInterrupt), OutputFolder(tmp_path, "demo", []).replace() as staging:
        (staging / "results.json").write_text("half")
        raise KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt), OutputFile(tmp_path / "rows.csv").replace() as file:
        file.write_text("half")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"results.json": "1"}


def test_a_manifest_cannot_reach_outside_its_folder(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "thesis.txt").write_text("mine")
    names = ["../thesis.txt", str(tmp_path / "thesis.txt")]
    (tmp_path / "out" / MANIFEST).write_text(json.dumps({"kind": "demo", "files": names}))
    write(tmp_path / "out", {"results.json": "1"})
    assert (tmp_path / "thesis.txt").read_text() == "mine"
