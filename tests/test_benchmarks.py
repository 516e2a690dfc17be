"""The benchmarks' entry point in a plain clone. No benchmark is run, and nothing is downloaded."""

import hashlib
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks import __main__ as entry
from benchmarks.common import data
from benchmarks.parts import PARTS
from calibrant.data import public


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """The modules that are started in a clone with no data, no other libraries and no network."""
    started = []

    def offline(*_):
        raise ConnectionError

    def start(command, **_):
        started.append(command[command.index("-m") + 1].removeprefix("benchmarks."))
        return subprocess.CompletedProcess(command, int(started[-1] == "audits.ddr"), "a table")

    monkeypatch.delenv("CALIBRANT_DATA", raising=False)
    monkeypatch.setenv("CALIBRANT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(entry, "WORK", tmp_path)
    monkeypatch.setattr(entry, "installed", lambda _: None)
    monkeypatch.setattr(entry.subprocess, "run", start)
    monkeypatch.setattr(data, "SHARED", tmp_path / "shared")
    monkeypatch.setattr(data, "DATA", tmp_path / "cache/data")
    monkeypatch.setattr(data, "DOWNLOADS", tmp_path / "cache/data")
    monkeypatch.setattr(data.huggingface_hub, "hf_hub_download", offline)
    monkeypatch.setattr(public.pooch, "retrieve", offline)
    return started


def test_what_cannot_run_is_skipped_with_its_reason(ran, capsys):
    assert entry.main([]) == entry.main(["speed.startup", "training.distill"]) == 0
    assert ran == ["speed.startup", "promises.guarantees"]
    printed = capsys.readouterr().out
    for reason in ("goemotions-minilm, which cannot be", "needs laplace-torch", "failed (ConnectionError)"):
        assert reason in printed


def test_public_data_is_fetched(ran, monkeypatch, capsys):
    def retrieve(address, checksum, name, folder):
        Path(folder).mkdir(parents=True)
        Path(folder, name).write_text("rows")

    made = public.DataSet("clinc150", "nowhere/", {"data_full.json": hashlib.sha256(b"rows").hexdigest()})
    monkeypatch.setitem(data.PUBLIC, data.CLINC150, made)
    monkeypatch.setattr(public.pooch, "retrieve", retrieve)
    entry.main(["training.distill"])
    assert (data.DATA / "clinc150/data_full.json").is_file()
    assert not ran and "could not be fetched from the hub" in capsys.readouterr().out
    monkeypatch.setattr(data.huggingface_hub, "hf_hub_download", lambda *_: None)
    entry.main(["training.distill"])
    assert ran == ["training.distill"]


def test_a_failure_neither_stops_the_rest_nor_is_kept(ran):
    assert entry.main(["audits.ddr", "speed.startup"]) == entry.main(["audits", "speed.startup"]) == 1
    assert ran == ["audits.ddr", "speed.startup", "audits.ddr"]


def test_every_part_is_a_module():
    assert [name for name in PARTS if not find_spec(f"benchmarks.{name}")] == []
