"""Joining a launcher's processes. No GPU is at hand, so stand-ins note what NCCL would be asked."""

from datetime import timedelta

import pytest
import torch

from calibrant.core.launch import is_follower
from calibrant.models.running import processes

LAUNCHER = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "LOCAL_RANK": "1"}


@pytest.fixture
def calls(monkeypatch):
    noted = {}

    def noting(name, result=None):
        return lambda *args, **options: noted.update({name: (args, options)}) or result

    for name in LAUNCHER:
        monkeypatch.delenv(name, raising=False)
    results = {"new_group": "patient", "get_rank": 1, "get_world_size": 2}
    for name in ("init_process_group", "all_reduce", "all_gather_object", *results):
        monkeypatch.setattr(torch.distributed, name, noting(name, results.get(name)))
    for name, result in {"is_available": True, "device_count": 2, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, noting(name, result))
    monkeypatch.setattr(processes, "_group_is_ours", False)
    yield noted
    processes._patient_group.cache_clear()


@pytest.mark.parametrize(
    "stray", [["LOCAL_RANK"], ["LOCAL_RANK", "RANK"], ["LOCAL_RANK", "RANK", "WORLD_SIZE"]]
)
def test_stray_ranks_are_no_launcher(stray, calls, monkeypatch):
    for name in stray:
        monkeypatch.setenv(name, LAUNCHER[name])
    assert processes.launched() is processes.ALONE and not is_follower() and not calls


@pytest.mark.parametrize("scripts_own_group", [False, True])
def test_processes_never_wait_inside_nccl(scripts_own_group, calls, monkeypatch):
    for name, value in LAUNCHER.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: scripts_own_group)
    joined = processes.launched()
    assert joined == processes.Processes(1, 2, torch.device("cuda:1")) and is_follower()
    assert ("init_process_group" in calls) != scripts_own_group
    assert calls["new_group"][1] == {"backend": "gloo", "timeout": timedelta(days=1)}
    joined.total(torch.ones(1))
    joined.gather(lambda: 1)
    assert calls["all_reduce"][1]["group"] == calls["all_gather_object"][0][2] == "patient"
