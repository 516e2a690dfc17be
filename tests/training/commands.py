"""Run commands in turn, as one process or as each of several: `python -m tests.training.commands DATA OUT`."""

import os
import sys
from pathlib import Path
from unittest import mock

from calibrant import report
from calibrant.cli import main
from calibrant.models.internals.anatomy import Anatomy


def run_all(data, out):
    """The number of rows that this process encoded, without those on which it inspected a model."""
    counts, run, inspect = [], Anatomy.run, Anatomy.__init__

    def counted(self, batch, *rest, **options):
        counts.append(len(batch))
        return run(self, batch, *rest, **options)

    def uncounted(*given):
        before = len(counts)
        inspect(*given)
        del counts[before:]

    splits = ["--train", data / "train.csv", "--val", data / "val.csv"]
    commands = [
        ["pretrain", "--corpus", data / "prose.txt", "--tokens", 1900, "--batch-size", 3, "--eval-every", 3],
        ["finetune", data / "backbone", *splits, "--epochs", 2, "--head", "pooled", "--learning-rate", 1e-3],
        [
            "compare",
            out / "finetune",
            *splits,
            "--test",
            data / "test.csv",
            "--methods",
            "temperature,laplace",
        ],
        ["predict", out / "compare", data / "test.csv"],
    ]
    commands[0] += ["--hellaswag", data / "swag.txt"]
    with (
        mock.patch.object(report, "render", return_value={"report.html": b""}),
        mock.patch.multiple(Anatomy, run=counted, __init__=uncounted),
    ):
        for words in commands:
            target = out / ("predictions.csv" if words[0] == "predict" else words[0])
            try:
                main([*map(str, words), "--device", "cpu", "--out", str(target)])
            except SystemExit as stop:
                if stop.code:
                    raise
    return sum(counts)


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    with mock.patch("torch.distributed.is_mpi_available", return_value=True):
        encoded = run_all(data, out)
    (out / f"encoded-{os.environ['RANK']}").write_text(str(encoded))
