import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.training.commands import run_all
from tests.training.samples import read_json, rows, weights_of


def test_two_processes_give_the_results_of_one(backbone, corpus, tmp_path):
    """With dropout on, and with counts that leave one process short of work or without any."""
    shutil.copytree(backbone(), tmp_path / "backbone")
    shutil.copy(corpus, tmp_path)
    (tmp_path / "swag.txt").write_text(
        "".join(f"Cats: the old\n{n}\ncat\ndog ran\nfish\nsang\n" for n in range(3))
    )
    for seed, (name, count) in enumerate({"train": 71, "val": 61, "test": 131}.items()):
        rows(count, seed).to_csv(tmp_path / f"{name}.csv", index=False)
    one, two = tmp_path / "one", tmp_path / "two"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    settings = {"CALIBRANT_CACHE": str(tmp_path / "cache"), "OMP_NUM_THREADS": "1"}
    settings["ACCELERATE_MIXED_PRECISION"] = "bf16"  # as `accelerate config` may have left it, to no effect
    done = subprocess.run(
        [sys.executable, "-m", *launch, "-m", "tests.training.commands", tmp_path, two],
        cwd=Path(__file__).parents[2],
        env=os.environ | loopback | settings,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Predictions:") == 1
    encoded = run_all(tmp_path, one)

    for command in ("pretrain", "finetune"):
        alone, shared = (read_json(out / command / "results.json")["runs"][0] for out in (one, two))
        assert (alone["processes"], shared["processes"], shared["tokens"]) == (1, 2, alone["tokens"])
        assert shared["curve"]["loss"] == pytest.approx(alone["curve"]["loss"], rel=1e-4)
        assert shared["evaluations"] == [pytest.approx(scores, rel=1e-4) for scores in alone["evaluations"]]
        torch.testing.assert_close(weights_of(two / command), weights_of(one / command), atol=2e-4, rtol=1e-3)
    alone, shared = (read_json(out / "compare" / "results.json") for out in (one, two))
    assert shared["selected"] == alone["selected"]
    for name, method in alone["methods"].items():
        assert shared["methods"][name]["metrics"]["test"]["nll"] == pytest.approx(
            method["metrics"]["test"]["nll"], rel=1e-4
        )
    frames = [pd.read_csv(out / "predictions.csv") for out in (one, two)]
    pd.testing.assert_frame_equal(*frames, atol=1e-3)
    assert frames[1].text.tolist() == rows(131, 2).text.tolist()
    shares = [int((two / f"encoded-{rank}").read_text()) for rank in range(2)]
    assert sum(shares) == encoded and min(shares) > encoded / 4
