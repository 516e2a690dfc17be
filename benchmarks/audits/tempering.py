"""The tempering audit on the Banking77 head, and on all weights of three small networks.

python -m benchmarks.audits.tempering OUT
"""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

import calibrant
from benchmarks.common.data import reference
from benchmarks.common.networks import trained_mlp


def digits(seed: int, out: Path) -> calibrant.Result:
    """scikit-learn's digits. Only 400 rows train the network, so that it has errors to be wrong about."""
    x, y = (torch.tensor(part) for part in load_digits(return_X_y=True))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    train, val, test = (((x[rows] / 16).float(), y[rows]) for rows in order.tensor_split([400, 1100]))
    network = trained_mlp(*train, 10, nn.CrossEntropyLoss(), steps=1500, seed=seed)
    return calibrant.audit_tempering(
        network, train=train, val=val, test=test, weights="all", seed=seed, out=out
    )


def banking77(out: Path) -> calibrant.Result:
    return calibrant.audit_tempering(**reference("banking77"), out=out)


def show(title: str, results: dict) -> None:
    def line(name: str, found: dict) -> None:
        setting = (
            f" at λ {found['tempering']:g}, σ² {found['prior_variance']:.2g}" if "tempering" in found else ""
        )
        print(
            f"  {name}{setting}: test",
            ", ".join(f"{m} {found['test'][m]:.4f}" for m in ("error", "nll", "ece")),
        )

    print(title, results["certificate"])
    for name, found in results["controls"].items():
        line(name, found)
    for found in results["sweep"]:
        if (found["tempering"], found["prior_variance"]) == (1, results["evidence_prior_variance"]):
            line(f"{found['structure']}, Bayes", found)
    for structure, best in results["best"].items():
        for goal, found in best.items():
            line(f"{structure}, best val {goal}", found)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    show("Banking77", banking77(root / "banking77").results)
    for seed in range(3):
        show(f"Digits, seed {seed}", digits(seed, root / f"digits-{seed}").results)
