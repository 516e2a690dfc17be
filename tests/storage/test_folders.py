import errno
import json
import os
import stat
import subprocess
import sys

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


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write_file(path, text):
    with OutputFile(path).replace() as file:
        file.write_text(text)
        return mode(file), mode(file.parent)


@pytest.mark.parametrize("kept", [0o600, 0o400, 0o640, 0o666])
def test_a_replaced_file_keeps_its_mode_and_is_private_while_it_is_written(tmp_path, kept):
    (ordinary := tmp_path / "ordinary").touch()
    write_file(path := tmp_path / "rows.csv", "1")
    assert mode(path) == mode(ordinary)
    path.chmod(kept)
    assert write_file(path, "2") == (0o600, 0o700)
    assert (path.read_text(), mode(path)) == ("2", kept)


def test_a_private_output_stays_private_even_where_its_files_change_names(tmp_path):
    write(tmp_path, {"results.json": "1", "figures/a.svg": "1", "tensors-1.bin": "1", "open.txt": "1"})
    for name in ("results.json", "figures/a.svg", "tensors-1.bin"):
        (tmp_path / name).chmod(0o600)
    (tmp_path / "figures").chmod(0o700)
    (tmp_path / "open.txt").chmod(0o644)
    private = ["results.json", "figures/a.svg", "tensors-2.bin", "new.html"]
    write(tmp_path, dict.fromkeys([*private, "open.txt"], "2"))
    assert {mode(tmp_path / name) for name in private} == {0o600}
    assert (mode(tmp_path / "figures"), mode(tmp_path / "open.txt")) == (0o700, 0o644)


def test_the_next_run_clears_what_a_killed_one_left_but_not_what_a_live_one_writes(tmp_path):
    code = (
        "import sys, pathlib; from calibrant.core.files import atomic\n"
        "with atomic(pathlib.Path(sys.argv[1])) as file: file.write_text('half'); print(flush=True); input()"
    )
    (tmp_path / ".download.partial").write_text("mine")
    command = [sys.executable, "-c", code, tmp_path / "other.csv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        write_file(tmp_path / "rows.csv", "1")
        assert "half" in contents(tmp_path).values()
        run.kill()
    write(tmp_path, {"results.json": "1"})
    assert {path.name for path in tmp_path.iterdir()} == {
        ".download.partial",
        "rows.csv",
        "results.json",
        MANIFEST,
    }


def test_files_that_windows_has_mapped_are_replaced(tmp_path, monkeypatch):
    """Windows lets a mapped file be renamed, but not deleted or overwritten."""
    write(tmp_path, {"results.json": "1", "same.bin": "1", "changed.bin": "1", "gone.bin": "1"})
    mapped = {path.stat().st_ino for path in tmp_path.glob("*.bin")}

    def as_on_windows(function):
        def guarded(*paths, **options):
            if not options and os.path.exists(paths[-1]) and os.stat(paths[-1]).st_ino in mapped:  # noqa: PTH110, PTH116
                raise PermissionError(errno.EACCES, "Access is denied")
            return function(*paths, **options)

        return guarded

    new = {"results.json": "2", "same.bin": "1", "changed.bin": "2"}
    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, as_on_windows(getattr(os, name)))
        write(tmp_path, new)
    assert len(contents(tmp_path)) == 5 and new.items() < contents(tmp_path).items()
    write(tmp_path, new)
    assert contents(tmp_path) == new
