"""Test NLL of the method that `compare` selects, beside the peers' best on each pair.

calibrant chooses on val. The best peer is named with hindsight, on test, which favours the peers.
"""

import statistics
from pathlib import Path

import numpy as np
from scipy.stats import bootstrap

import calibrant
from benchmarks.common import WORK
from benchmarks.common.data import lacking
from benchmarks.common.pairs import PAIRS, encoded, pair
from benchmarks.common.timing import require, table
from benchmarks.quality.peer_methods import losses, peer_losses

LIBRARIES = ("probmetrics", "laplace-torch", "scikit-learn")


def peers_of(name: str, work: Path) -> dict[str, np.ndarray]:
    """Each peer's loss on each test row. They take minutes, so they are kept."""
    path = work / f"peers-{name}.npz"
    if not path.exists():
        np.savez(work / "partial.npz", **peer_losses(encoded(name, work)))
        (work / "partial.npz").replace(path)
    return dict(np.load(path))


def gain(own: np.ndarray, other: np.ndarray, axis: int = -1) -> np.ndarray:
    return 1 - own.mean(axis) / other.mean(axis)


def measure(work: Path) -> str:
    rows, gains = [], []
    for name, (title, needs) in PAIRS.items():
        if reason := lacking(needs):
            print(f"Skipped {title}. {reason}", flush=True)
            continue
        peers, targets = peers_of(name, work), encoded(name, work).parts["test"].y.numpy()
        result = calibrant.compare(**pair(name, work), detector="none")
        probabilities = result.predictions(result.selected).filter(regex="^p_").to_numpy()
        own = losses(probabilities[:, 1:] if result.results["task"] == "binary" else probabilities, targets)
        reported = {
            key: result.results["methods"][key]["metrics"]["test"]["nll"]["value"]
            for key in result.predictors
        }
        require(
            np.isclose(own.mean(), reported[result.selected]), f"{name}: the two NLLs of calibrant differ."
        )
        # For several labels, the peer has a temperature for each.
        if targets.ndim == 1 or targets.shape[1] == 1:
            agrees = np.isclose(peers["probmetrics ts-mix"].mean(), reported["temperature"], rtol=0.01)
            require(agrees, f"{name}: temperature scaling differs from that of probmetrics.")
        means = {peer: rows.mean() for peer, rows in peers.items()}
        best = min(means, key=means.__getitem__)
        low, high = bootstrap(
            (own, peers[best]), gain, paired=True, n_resamples=2000, method="percentile", rng=0
        ).confidence_interval
        gains.append(gain(own, peers[best]))
        each = (
            min(mean for peer, mean in means.items() if peer.startswith(library)) for library in LIBRARIES
        )
        figures = (f"{value:.4f}" for value in (reported["map"], *each))
        rows.append(
            [
                title,
                *figures,
                f"{own.mean():.4f}, `{result.selected}`",
                f"{gains[-1]:.1%} ({low:.1%} to {high:.1%})",
            ]
        )
        print(f"{title}: the best peer is {best}.", flush=True)
    header = ["Pair", "As it is", *LIBRARIES, "calibrant", "Gain over the best peer"]
    return table(header, rows) + f"\n\nThe mean gain is {statistics.mean(gains):.1%}." if gains else ""


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    print(measure(WORK))
