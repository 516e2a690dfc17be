"""Regression on five UCI sets: a small network, one 60/20/20 split each, and the default methods.

python -m benchmarks.quality.regression
"""

import numpy as np
import torch
from torch import nn

import calibrant
from benchmarks.common.data import DATA
from benchmarks.common.networks import trained_mlp

SHOWN = ("map", "temperature", "laplace", "sghmc", "stack")


def trained_regressor(name: str) -> tuple[nn.Module, dict[str, tuple[torch.Tensor, torch.Tensor]]]:
    table = torch.tensor(np.loadtxt(DATA / f"uci_regression/{name}/data.txt"), dtype=torch.float32)
    table = table[np.sort(np.unique(table[:, :-1], axis=0, return_index=True)[1])]  # repeats would leak
    table = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))]
    train, val, test = table.tensor_split([len(table) * 3 // 5, len(table) * 4 // 5])
    scale, centre = torch.std_mean(train, 0)
    standard = (train - centre) / scale
    network = trained_mlp(standard[:, :-1], standard[:, -1:], 1, nn.MSELoss(), steps=2000, seed=0)
    with torch.no_grad():  # predict in the target's own units
        network[-1].weight.mul_(scale[-1])
        network[-1].bias.mul_(scale[-1]).add_(centre[-1])
    parts = {"train": train, "val": val, "test": test}
    splits = {role: (((rows - centre) / scale)[:, :-1], rows[:, -1]) for role, rows in parts.items()}
    return network, splits


def compare(name: str) -> calibrant.Comparison:
    network, splits = trained_regressor(name)
    return calibrant.compare(network, task="regression", **splits)


if __name__ == "__main__":
    print(f"| Set | {' | '.join(SHOWN)} | Selected | RMSE | CRPS | In the 90% interval |")
    for name in ("concrete", "energy", "power-plant", "wine-quality-red", "yacht"):
        result = compare(name)
        scores = {m: result.results["methods"][m]["metrics"]["test"] for m in result.predictors}
        before, after = ({key: e["value"] for key, e in scores[m].items()} for m in ("map", result.selected))
        cells = [name, *(f"{scores[m]['nll']['value']:.3f}" for m in SHOWN), result.selected]
        cells += [f"{before[key]:.3f} → {after[key]:.3f}" for key in ("rmse", "crps")]
        print("|", " | ".join(cells), f"| {before['coverage_90']:.0%} → {after['coverage_90']:.0%} |")
