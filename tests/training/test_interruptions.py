"""A kill or a full disk at each step of writing a checkpoint or the final model."""

import errno
import stat
import uuid

import pytest
import safetensors.torch
import torch

from calibrant.engine.training.runs import MODEL_FILES
from calibrant.storage.runs import RunFolder
from calibrant.training import checkpoint
from calibrant.training.checkpoint import CHECKPOINT, read_checkpoint
from calibrant.training.record import RECORD, TrainedRun, finish_run, finished_run, read_run
from tests.faults.test_interruptions import each_interruption
from tests.training.samples import weights_of
from tests.training.test_finetune import finetune
from tests.training.test_loop import Line, run

MODEL = ("adapter/adapter_model.safetensors", "config.json", "model.safetensors", "tokenizer.json")


def save_file(tensors, path, metadata=None):
    """What safetensors does, in steps that can be interrupted."""
    temporary = path.with_name(f".tmp{uuid.uuid4().hex[:6]}")
    temporary.write_bytes(safetensors.torch.save(tensors, metadata))
    temporary.replace(path)


def train_and_save(folder):
    def save(staging):
        (staging / "adapter").mkdir()
        for name in MODEL:
            save_file(job.module.state_dict(), staging / name)

    with RunFolder(folder, "finetune", MODEL_FILES).held():
        if not finished_run(folder, {"seed": 0}):
            job = Line()
            finish_run(folder, TrainedRun({"seed": 0}, run(job, folder, steps=8, select=True), {}), save)


def files_of(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def model_of(folder):
    return [(folder / name).read_bytes() for name in MODEL]


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_an_interrupted_run_keeps_its_progress_and_never_shows_half_a_model(fault, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "save_file", save_file)
    train_and_save(whole := tmp_path / "whole")
    (folder := tmp_path / "run").mkdir()
    for place in (whole, folder):
        (place / "notes.txt").write_text("mine")
    kept = []
    for left in each_interruption(train_and_save, folder, tmp_path, monkeypatch, fault):
        saved = read_run(left) or ((left / CHECKPOINT).exists() and read_checkpoint(left / CHECKPOINT))
        kept.append(saved.history.step if saved else 0)
        if (left / "config.json").exists() or (left / RECORD).exists():
            assert model_of(left) == model_of(whole)
        train_and_save(left)
        assert model_of(left) == model_of(whole) and files_of(left) == files_of(whole)
    # An error while clearing up does not stop a run, which then finishes.
    stopped = kept if fault == "kill" else [step for step in kept if step < 8]
    assert stopped == sorted(stopped) and set(kept) == {0, 4, 8}


def test_a_write_that_the_system_refuses_is_an_os_error_and_the_run_goes_on_later(
    backbone, tmp_path, no_figures
):
    resource = pytest.importorskip("resource")
    options = {"lora": True, "lora_rank": 1, "lora_blocks": 1}  # so that the checkpoint is the smaller file
    finetune(backbone(), whole := tmp_path / "whole", **options)
    folder, limits = tmp_path / "cut", resource.getrlimit(resource.RLIMIT_FSIZE)
    for size, has_checkpoint in ((4000, False), ((whole / "model.safetensors").stat().st_size - 1, True)):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(OSError, match="cut") as raised:
                finetune(backbone(), folder, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert raised.value.errno == errno.EFBIG
        assert {name for name in files_of(folder) if ".calibrant" not in name} == {
            *[CHECKPOINT] * has_checkpoint
        }
    finetune(backbone(), folder, **options)
    torch.testing.assert_close(weights_of(folder), weights_of(whole), rtol=0, atol=0)
    # Whoever may read the config may read the weights.
    assert len({stat.S_IMODE((folder / name).stat().st_mode) for name in MODEL}) == 1
