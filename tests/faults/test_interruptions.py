"""A kill or a full disk at each step of writing, and a predictor shared by threads."""

import errno
import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import calibrant
from tests.storage.format_cases import rows
from tests.tiny_models import tiny_adapter, tiny_classifier

LOGITS, LABELS = rows("multiclass", 40, 1)
NAMES = ("red", "green", "blue")
STEPS = [(os, "replace"), (os, "fsync"), (os, "unlink"), (Path, "write_bytes"), (Path, "write_text")]


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    named = {file.relative_to(folder).as_posix(): file for file in files}
    return {name: file.read_bytes() for name, file in named.items() if ".partial" not in name}


def each_interruption(work, folder, tmp_path, monkeypatch, fault):
    """Each state that `work` leaves `folder` in, when it is stopped at its first step, its second, and so on."""
    pristine, states = shutil.copytree(folder, tmp_path / "pristine"), []
    for stop in itertools.count():
        steps, left = itertools.count(), tmp_path / f"left-{stop}"

        def stepping(function, stop=stop, steps=steps, left=left):
            def step(*args, **options):
                if next(steps) == stop:
                    if fault == "kill":  # What is on disk now is all that a killed process leaves.
                        shutil.copytree(folder, left)
                    raise OSError(errno.ENOSPC, "No space left on device")
                return function(*args, **options)

            return step

        with monkeypatch.context() as patch:
            for owner, name in STEPS:
                patch.setattr(owner, name, stepping(getattr(owner, name)))
            try:
                work(folder)
            except OSError as error:
                assert error.errno == errno.ENOSPC
        if next(steps) <= stop:
            assert stop > 3
            return
        if fault == "kill":
            shutil.rmtree(folder)
            left.rename(folder)
        if (state := contents(folder)) not in states:
            states.append(state)
            yield folder
        shutil.rmtree(folder)
        shutil.copytree(pristine, folder)


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_an_interrupted_save_leaves_the_old_predictor_or_the_new_and_can_be_repeated(
    fault, tmp_path, monkeypatch
):
    old, new = (
        calibrant.fit(None, name, scores="logits", val=(LOGITS, LABELS)) for name in ("map", "vector")
    )
    old.save(folder := tmp_path / "saved")
    (folder / "notes.txt").write_text("mine")
    seen = set()
    for left in each_interruption(new.save, folder, tmp_path, monkeypatch, fault):
        found = calibrant.load(left)
        seen.add(found.method)
        expected = {"map": old, "vector": new}[found.method]
        pd.testing.assert_frame_equal(found.predict(LOGITS), expected.predict(LOGITS))
        new.save(left)
        assert calibrant.load(left).method == "vector" and (left / "notes.txt").read_text() == "mine"
    assert seen == {"map", "vector"}


@pytest.mark.parametrize(("fault", "changes"), [("kill", {"hidden_act": "relu"}), ("full disk", {})])
def test_an_interrupted_save_never_joins_a_predictor_to_parts_of_another_model(
    fault, changes, tmp_path, monkeypatch
):
    texts, fitted = ["one", "two more", "and three"], {}
    for name, settings in (("map", {}), ("vector", changes)):
        model = tiny_classifier(tmp_path / name, labels=NAMES, num_hidden_layers=1, **settings)
        fitted[name] = calibrant.fit(model, name, val=(texts * 2, list(NAMES) * 2), detector="none")
    fitted["map"].save(folder := tmp_path / "saved", include_model=True)
    work, seen = partial(fitted["vector"].save, include_model=True), set()
    work(whole := tmp_path / "whole")
    for left in each_interruption(work, folder, tmp_path, monkeypatch, fault):
        found = calibrant.load(left) if (left / "predictor.json").exists() else None
        seen.add(found and found.method)
        if found is not None:
            pd.testing.assert_frame_equal(found.predict(texts), fitted[found.method].predict(texts))
        work(left)
        assert contents(left) == contents(whole)
    assert seen == ({"map", None, "vector"} if changes else {"map", "vector"})


def test_included_weights_are_written_like_any_other_file(tmp_path):
    resource = pytest.importorskip("resource")
    adapter = tiny_adapter(tmp_path / "adapter", tiny_classifier(tmp_path / "model", labels=NAMES))
    predictor = calibrant.fit(adapter, "map", val=(list("abcdef"), list(NAMES) * 2), detector="none")
    predictor.save(folder := tmp_path / "saved", include_model=True)
    assert len({(folder / name).stat().st_mode for name in contents(folder)}) == 1
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    for name in ("model-adapter/adapter_model.safetensors", "model/model.safetensors"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[name]) - 1, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                predictor.save(folder, include_model=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert contents(folder) == before


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_an_interrupted_comparison_never_leaves_a_report_of_another_predictor(fault, tmp_path, monkeypatch):
    def render(page, results):
        return dict.fromkeys(("report.html", "figures/gain.svg"), results["selected"].encode())

    monkeypatch.setattr("calibrant.report.render", render)
    old, new = (
        calibrant.compare(scores="logits", val=(LOGITS, LABELS), methods=[name], select=name)
        for name in ("map", "vector")
    )
    old.save(folder := tmp_path / "run")
    new.save(whole := tmp_path / "whole")
    seen = set()
    for left in each_interruption(new.save, folder, tmp_path, monkeypatch, fault):
        method, files = calibrant.load(left).method, contents(left)
        assert files.get("report.html") in (None, method.encode())
        if "results.json" in files:  # It stands for a whole run.
            seen.add(method)
            assert json.loads(files["results.json"])["selected"] == method
            assert files["report.html"] == files["figures/gain.svg"]
        new.save(left)
        assert contents(left) == contents(whole)
    assert seen == {"map", "vector"}


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_an_interrupted_export_leaves_the_old_graph_or_the_new(fault, tmp_path, monkeypatch):
    folder, seen = tmp_path / "out", set()
    monkeypatch.setenv("CALIBRANT_CACHE", str(folder / "cache"))  # A kill stops the receipt too.
    monkeypatch.setattr(
        "calibrant.serving.graph.onnx_graph", lambda deployed, _: deployed.package.method.encode()
    )
    old, new = (
        calibrant.fit(None, name, scores="logits", val=(LOGITS, LABELS)) for name in ("map", "vector")
    )
    calibrant.export(old, onnx=(graph := folder / "graph.onnx"))
    for _ in each_interruption(
        lambda _: calibrant.export(new, onnx=graph), folder, tmp_path, monkeypatch, fault
    ):
        seen.add(graph.read_text())
        if fault == "kill":  # With no room for a receipt, the file no longer counts as calibrant's own.
            calibrant.export(new, onnx=graph)
            assert graph.read_text() == "vector"
    assert seen == {"map", "vector"}


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_interrupted_predictions_leave_a_whole_file_or_none(fault, tmp_path, monkeypatch):
    predictor = calibrant.fit(None, "map", scores="logits", val=(LOGITS, LABELS))
    (folder := tmp_path / "out").mkdir()

    def work(folder):
        calibrant.predict(predictor, LOGITS, out=folder / "scored.csv")

    files = (left / "scored.csv" for left in each_interruption(work, folder, tmp_path, monkeypatch, fault))
    assert {len(pd.read_csv(file)) if file.exists() else None for file in files} == {None, len(LOGITS)}


@pytest.mark.parametrize(
    "method", ["stack", calibrant.SinglePass(blocks=1), calibrant.LaplaceBlocks(draws=2)]
)
def test_threads_that_share_a_predictor_get_their_own_answers(method, tmp_path):
    texts = [f"text {number} " + "ab" * (number % 7) for number in range(36)]
    model = tiny_classifier(tmp_path / "model", labels=NAMES)
    calibrant.fit(model, method, val=(texts, list(NAMES) * 12)).save(tmp_path / "saved")
    predictor, parts = calibrant.load(tmp_path / "saved"), [texts[start::12] for start in range(12)]
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(predictor.predict, parts))
    for part, frame in zip(parts, found, strict=True):
        pd.testing.assert_frame_equal(frame, predictor.predict(part))
