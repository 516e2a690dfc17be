"""Time and peak memory as the rows and the classes grow, each case in a new process.

    python -m benchmarks.speed.scale [rows] [classes] [predict]

`rows` and `classes` run a whole `compare`, with the default methods, on a made-up network. It has the widths and
depths of MiniLM or BERT, so all that is kept has its real size, but it costs almost nothing to run. `predict` is the
command, on a file of texts, with a `stack` and a detector on a two-block transformer of width 32.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

from benchmarks.common.timing import table, timed_process

# Train rows, val and test rows, outputs, width, blocks, and whether a row has one class.
CASES = {
    "rows": [(43_000, 5_400, 28, 384, 7, False), (430_000, 54_000, 28, 384, 7, False)],
    "classes": [(5_000, 1_000, 100, 768, 13, True), (5_000, 1_000, 1_000, 768, 13, True)],
}
PREDICTED = (100_000, 1_000_000)
INPUTS = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(width, INPUTS), nn.GELU(), nn.Linear(INPUTS, width))

    def forward(self, state: torch.Tensor) -> torch.Tensor:
        return nn.functional.layer_norm(state + 4 * self.inner(state), state.shape[1:])


@torch.no_grad()
def compare_case(
    train: int, held: int, outputs: int, width: int, blocks: int, exclusive: bool, out: str
) -> None:
    """Labels are drawn from the network's own probabilities: as they are on train, and softened elsewhere."""
    import calibrant

    torch.manual_seed(0)
    trunk = nn.Sequential(*(Block(width) for _ in range(blocks)))
    model = nn.Sequential(nn.Linear(INPUTS, width), trunk, nn.Tanh(), nn.Linear(width, outputs)).eval()
    scale, centre = torch.std_mean(model(torch.randn(2048, INPUTS)), 0)
    scale /= 8 if exclusive else 2
    model[-1].weight /= scale[:, None]
    model[-1].bias.sub_(centre).div_(scale).sub_(0 if exclusive else 4.5)

    def split(rows: int, sharpness: float) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = torch.randn(rows, INPUTS)
        logits = sharpness * torch.cat([model(part) for part in inputs.split(2048)])
        return inputs, logits.softmax(1).multinomial(1)[:, 0] if exclusive else logits.sigmoid().bernoulli()

    calibrant.compare(model, train=split(train, 1), val=split(held, 0.8), test=split(held, 0.8), out=out)


def compare_table(name: str, work: Path) -> str:
    columns = []
    for case in CASES[name]:
        out = work / "run"
        whole, peak = timed_process(
            [sys.executable, "-m", __spec__.name, "--case", json.dumps([*case, str(out)])]
        )
        results = json.loads((out / "results.json").read_text(encoding="utf-8"))
        columns.append(
            {
                "": f"{case[0]:,} rows, {case[2]:,} outputs",
                "Fitting, s": f"{results['seconds']['fit']:.0f}",
                "The whole run, s": f"{whole:.0f}",
                "Peak memory, GB": f"{peak:.1f}",
            }
            | {
                f"`{method}` alone, s": f"{entry['fit_seconds']:.1f}"
                if entry["status"] == "ok"
                else entry["status"]
                for method, entry in results["methods"].items()
            }
        )
        print(*results["warnings"], sep="\n", file=sys.stderr)
    header, *rows = ([key, *(column[key] for column in columns)] for key in columns[0])
    return table(header, rows)


def predict_table(work: Path) -> str:
    import transformers

    import calibrant
    from benchmarks.common.data import GOEMOTIONS, lacking, reference

    if reason := lacking(GOEMOTIONS):
        return f"Skipped `predict`. {reason}"
    files = reference("goemotions")
    config = transformers.AutoConfig.from_pretrained(files["model"])
    config.update(
        {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    predictor = calibrant.fit(
        model, calibrant.Stack(bank_size=1000), val=files["val"], tokenizer=files["model"]
    )
    predictor.save(work / "predictor", include_model=True)
    texts, rows = pd.read_csv(files["train"], sep="\t", header=None)[0].to_numpy(), []
    for count in PREDICTED:
        pd.DataFrame({"text": np.resize(texts, count)}).to_csv(work / "texts.csv", index=False)
        out = work / f"scored-{count}.csv"
        command = [
            sys.executable,
            "-m",
            "calibrant",
            "predict",
            work / "predictor",
            work / "texts.csv",
            "--out",
            out,
        ]
        seconds, peak = timed_process(command, stdout=sys.stderr)
        rows.append([f"{len(pd.read_csv(out, usecols=['confidence'])):,}", f"{seconds:.0f}", f"{peak:.2f}"])
    return table(["Rows predicted", "Seconds", "Peak memory, GB"], rows)


def main(names: list[str]) -> None:
    Path("runs").mkdir(exist_ok=True)
    for name in names or [*CASES, "predict"]:
        with tempfile.TemporaryDirectory(dir="runs") as work:
            os.environ["CALIBRANT_CACHE"] = str(Path(work, "cache"))
            print(
                predict_table(Path(work)) if name == "predict" else compare_table(name, Path(work)),
                flush=True,
            )


if __name__ == "__main__":
    compare_case(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--case"] else main(sys.argv[1:])
