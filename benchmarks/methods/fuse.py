"""`fuse` beside its baselines, on the UCI sets and the VADER ratings.

python -m benchmarks.methods.fuse OUT [uci|vader]

The sizes and noise levels are those of Klyuchnikov and Burnaev. Each run draws 75 gold rows, stratified, and
225 other rows whose labels are flipped at the noise level, and tests on up to 2,000 of the rest. It makes the
command's three fits, without its intervals and report, and scores the multi-fidelity posterior that is not saved too.
Finished sets are kept in OUT, and are not repeated.
"""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from benchmarks.common.data import DATA
from calibrant.core.task import Task
from calibrant.methods.fusion.classifier import Classifier
from calibrant.methods.fusion.fitting import FUSED, GOLD_ONLY, METHODS, Fusion
from calibrant.methods.fusion.kernel import FusionRows
from calibrant.methods.fusion.trust import assess_trust
from calibrant.metrics import Scorer
from calibrant.models import TextInputs
from calibrant.models.embedding import open_embedder
from calibrant.sources.features.scaling import Scaling

GOLD, CHEAP, TEST, SEEDS, NOISES = 75, 225, 2000, 3, (0.2, 0.4)
UCI = {"diabetes": 2, "german": 1, "hypothyroid": 1, "mushroom": 1}
UCI |= {"satimage": 1, "spambase": 1, "splice": 0, "waveform-40": 0}
"""Each set's positive class."""
VADER, TEXTS = ("tweets", "movieReviewSnippets", "amazonReviewSnippets"), 1000
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def uci(name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Features, gold labels, and cheap labels before any noise."""
    frame = pd.read_csv(DATA / "uci_classification" / f"{name}.tsv.gz", sep="\t")
    labels = (frame.pop("target") == UCI[name]).to_numpy(int)
    return frame.to_numpy(float), labels, labels


def ratings(name: str) -> pd.DataFrame:
    """Random distinct texts. Cheap: one random rater's score is above 0. Gold: the others' mean is."""
    options = {
        "sep": "\t",
        "header": None,
        "quoting": csv.QUOTE_NONE,
        "encoding": "utf-8-sig",
        "index_col": 0,
    }
    texts, scores = (
        pd.read_csv(DATA / "multifidelity" / "vader_ratings" / f"{name}_{part}.txt", **options).iloc[:, -1]
        for part in ("GroundTruth", "anonDataRatings")
    )
    rows = texts.rename("text").to_frame().join(scores.rename("scores"), how="inner").dropna()
    rows, rng = rows.drop_duplicates("text").sample(TEXTS, random_state=0), np.random.default_rng(0)
    shuffled = [rng.permutation(json.loads(cell)) for cell in rows.pop("scores")]
    return rows.assign(
        gold=[int(s[1:].mean() > 0) for s in shuffled], cheap=[int(s[0] > 0) for s in shuffled]
    )


def vader(name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The texts are encoded once, as `fuse` would, and then split many ways."""
    rows = ratings(name)
    model = open_embedder(ENCODER)
    features = model.encode(TextInputs(rows.text.tolist()), layers=()).encoded.logits
    return features.numpy(), rows.gold.to_numpy(), rows.cheap.to_numpy()


def membership(classifier: Classifier, fitted: torch.Tensor, unseen: torch.Tensor) -> dict[str, float]:
    """How well each clue tells gold rows from unseen ones: AUROC, and the share found at 1% false positives."""
    x, kept = torch.cat([fitted, unseen]), classifier.posterior
    vectors = (
        kept.points if hasattr(kept, "points") else torch.cat([kept.trend[:-1], kept.waves.frequencies], 1).T
    )
    prediction, unit = classifier.predict(x), torch.nn.functional.normalize
    clues = {
        "vector": (unit(x) @ unit(vectors).T).abs().amax(1),
        "epistemic": -prediction.epistemic,
        "confidence": -prediction.total,
    }
    found, member = {}, np.arange(len(x)) < len(fitted)
    for name, clue in clues.items():
        found[f"by {name}"] = roc_auc_score(member, clue)
        found[f"found by {name}"] = (clue[member] > clue[~member].quantile(0.99)).double().mean().item()
    return found


def run(x: np.ndarray, truth: np.ndarray, rated: np.ndarray, noise: float, seed: int) -> list[dict]:
    gold, rest = train_test_split(np.arange(len(x)), train_size=GOLD, stratify=truth, random_state=seed)
    cheap, test = rest[:CHEAP], rest[CHEAP : CHEAP + TEST]
    noisy = rated[cheap] ^ (np.random.default_rng(seed).random(CHEAP) < noise)
    features, labels = torch.from_numpy(x[np.r_[gold, cheap]]), torch.from_numpy(np.r_[truth[gold], noisy])
    scaling, places = Scaling.of(features, seed), torch.arange(GOLD + CHEAP)
    items = torch.unique(features, dim=0, return_inverse=True)[1]
    rows = FusionRows(scaling(features), labels[:, None].double(), places < GOLD, items)
    fusion = Fusion(rows, seed)
    posteriors = {name: fusion.fit(name) for name in METHODS}
    fitted = {name: fusion.student(name, one) for name, one in posteriors.items()}
    fitted["posterior"] = posteriors[FUSED]
    trust = assess_trust(rows, items, fusion.fit(GOLD_ONLY), seed).agreement
    common = {"noise": noise, "seed": seed, "agreement": (noisy == truth[cheap]).mean(), **trust}
    scorer, found = (
        Scorer(Task("binary", ("0", "1")), torch.from_numpy(truth[test, None]), resamples=0, extra=["auroc"]),
        [],
    )
    for name, classifier in fitted.items():
        scores = scorer.score(classifier.predict(scaling(torch.from_numpy(x[test])))).estimates
        values = {key: score["value"] for key, score in scores.items()}
        if name in (FUSED, "posterior"):
            values |= membership(classifier, rows.x[:GOLD], scaling(torch.from_numpy(x[test])))
        found.append({"method": name, "informative": fusion.informative} | common | values)
    return found


def report(out: Path) -> None:
    runs = pd.DataFrame([row for file in sorted(out.glob("*.json")) for row in json.loads(file.read_text())])
    print(runs.pivot_table("auroc", "set", ["noise", "method"]).round(3).to_string())
    print(runs.groupby(["family", "noise", "method"]).auroc.mean().unstack().round(4))
    noisy = runs[runs.noise > 0]
    print(noisy.groupby(["noise", "method"]).auroc.mean().unstack().round(4))
    print(noisy.groupby("method")[["auroc", "accuracy", "nll", "ece"]].mean().round(4))
    each = noisy.pivot_table("auroc", "set", "method")
    for baseline in ("gold-only", "pooled"):
        gain = each["multi-fidelity"] - each[baseline]
        print(
            f"over {baseline}: {gain.mean():+.4f} ± {gain.sem():.4f}, ahead on {(gain > 0).sum()} of {len(gain)}"
        )
    fused = runs[runs.method == "multi-fidelity"]
    print(fused.groupby("noise").informative.mean().round(2))
    clues = runs.groupby(["method", "set"])[[name for name in runs if "by " in name]].mean().dropna()
    print(clues.groupby("method").agg(["mean", "max"]).T.round(3))
    told = fused.dropna(subset="value")
    covered = told.agreement.between(told.low, told.high).mean()
    error = (told.value - told.agreement).abs().mean()
    print(
        f"agreement: given in {len(told)} of {len(fused)} runs, off by {error:.3f}, covered in {covered:.0%}"
    )


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    families = {"uci": (UCI, uci, NOISES), "vader": (VADER, vader, (0.0, *NOISES))}
    for family in sys.argv[2:] or families:
        names, load, noises = families[family]
        for name in (name for name in names if not (out / f"{name}.json").exists()):
            data = load(name)
            rows = [row for noise in noises for seed in range(SEEDS) for row in run(*data, noise, seed)]
            (out / f"{name}.json").write_text(
                json.dumps([{"family": family, "set": name} | row for row in rows])
            )
    report(out)
