"""Every detector, and the best layer in hindsight, on four pairs of test sets.

python -m benchmarks.quality.detectors
"""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.common.data import DATA, SHARED, clinc150
from calibrant.core.encoded import Encoded
from calibrant.core.likelihood import likelihood_of
from calibrant.core.task import Task
from calibrant.decisions.ood import BASE_SCORES, REPORT_ONLY_AGGREGATORS, SAVABLE_AGGREGATORS
from calibrant.decisions.policy import fit_policy
from calibrant.decisions.rule import Evidence
from calibrant.decisions.targets import Targets
from calibrant.models import Model, TextInputs, open_model

FROZEN = "sentence-transformers/all-MiniLM-L6-v2"
SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Pair:
    name: str
    task: Task
    train: Encoded
    val: Encoded
    test: Encoded
    ood: Encoded


def encode(model: Model, texts: Sequence[str], targets: Sequence | None = None) -> Encoded:
    encoded = model.encode(TextInputs(list(texts))).encoded
    return replace(encoded, targets=None if targets is None else torch.tensor(targets))


def banking77() -> Pair:
    model = open_model(SHARED / "models/banking77-minilm")
    task = Task("multiclass", tuple(model.label_names))
    tables = (pd.read_csv(DATA / f"banking77/{name}.csv") for name in ("split-train", "split-val", "test"))
    splits = (encode(model, rows.text, [*map(task.labels.index, rows.category)]) for rows in tables)
    return Pair("Banking77", task, *splits, encode(model, clinc150()["oos_test"].text))


def goemotions() -> Pair:
    model = open_model(SHARED / "models/goemotions-minilm")
    task = Task("multilabel", tuple(model.label_names))
    splits = []
    for name, most in (("train", 10_000), ("dev", 1_000), ("test", None)):
        rows = pd.read_csv(DATA / f"goemotions/{name}.tsv", sep="\t", header=None, dtype=str, na_filter=False)
        targets = [
            [float(str(k) in labels.split(",")) for k in range(task.width)] for labels in rows[1][:most]
        ]
        splits.append(encode(model, rows[0][:most], targets))
    reviews = pd.read_csv(DATA / "sst2/test.tsv", sep="\t", quoting=csv.QUOTE_NONE)
    return Pair("GoEmotions", task, *splits, encode(model, reviews.sentence))


def clinc_pairs() -> Iterator[Pair]:
    """A frozen encoder, whose own head is unused. The second pair's head never sees every fourth intent."""
    torch.manual_seed(0)
    network = AutoModelForSequenceClassification.from_pretrained(FROZEN)
    model, tables = open_model(network, tokenizer=AutoTokenizer.from_pretrained(FROZEN)), clinc150()
    intents = sorted(set(tables["train"].label))
    splits = [encode(model, tables[name].text, [*map(intents.index, tables[name].label)]) for name in SPLITS]
    yield with_linear_head("CLINC150", *splits, encode(model, tables["oos_test"].text))
    known = [rows.take((rows.y % 4 != 0).nonzero()[:, 0]) for rows in splits]
    yield with_linear_head(
        "Held-out intents", *known, splits[-1].take((splits[-1].y % 4 == 0).nonzero()[:, 0])
    )


def with_linear_head(name: str, train: Encoded, val: Encoded, test: Encoded, ood: Encoded) -> Pair:
    last = list(train.layers)[-1]
    head = LogisticRegression(max_iter=200).fit(train.layers[last].numpy(), train.y.numpy())

    def headed(rows: Encoded, labelled: bool = True) -> Encoded:
        logits = torch.from_numpy(head.decision_function(rows.layers[last].numpy())).float()
        targets = torch.searchsorted(torch.from_numpy(head.classes_), rows.y) if labelled else None
        return Encoded(logits, rows.layers[last], rows.layers, targets=targets)

    task = Task("multiclass", tuple(map(str, head.classes_)))
    return Pair(name, task, headed(train), headed(val), headed(test), headed(ood, labelled=False))


def measure(pair: Pair) -> dict:
    task, likelihood, targets = pair.task, likelihood_of(pair.task), Targets()
    val, test, ood = ((rows, likelihood.point(rows.logits)) for rows in (pair.val, pair.test, pair.ood))
    evidence = Evidence(task, pair.train, val)
    found = fit_policy(targets, evidence).measure(evidence, test, {}, {"ood": ood})
    detectors, layers = found["ood"]["ood"], found["ood_layers"]["ood"]
    aggregators = (*SAVABLE_AGGREGATORS, *REPORT_ONLY_AGGREGATORS)
    aggregated = [f"{base}-{aggregator}" for base in BASE_SCORES for aggregator in aggregators]
    return {
        "rows in / out": f"{len(pair.test):,} / {len(pair.ood):,}",
        "best layer": "{score}, {layer}".format(**layers["best"]),
        "its AUROC": layers["best"]["auroc"],
        "gap": layers["gap"],
        **{f"default: {key}": value for key, value in detectors["default"].items()},
        "default: false alarms": found["detector"]["flagged"],
        **{name: detectors[name]["auroc"] for name in ("max-softmax", "energy", "last-layer", *aggregated)},
    }


def main() -> None:
    results = {pair.name: measure(pair) for pair in (banking77(), goemotions(), *clinc_pairs())}
    print("| |", " | ".join(results), "| Mean |")
    print("|---" * (len(results) + 2) + "|")
    for key in next(iter(results.values())):
        cells = [result[key] for result in results.values()]
        if isinstance(cells[0], float):
            cells = [f"{value:.4f}" for value in (*cells, sum(cells) / len(cells))]
        print(f"| {key} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
