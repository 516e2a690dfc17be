"""CLINC150's domains, asked of a model of entailment or, given its address, of SmolLM2 behind a server.

python -m benchmarks.quality.asked [URL]
"""

import json
import random
import sys

import pandas as pd

import calibrant
from benchmarks.common.data import DATA, clinc150
from benchmarks.common.timing import interval, table

FEW = ["banking", "travel", "work"]


def domains() -> dict[str, pd.DataFrame]:
    intents = json.loads((DATA / "clinc150/domains.json").read_text(encoding="utf-8"))
    names, whole, splits = {one: domain for domain in intents for one in intents[domain]}, clinc150(), {}
    for split, count in (("val", 300), ("test", 500)):
        rows = whole[split].iloc[random.Random(0).sample(range(len(whole[split])), count)]
        splits[split] = rows.assign(label=rows["label"].map(names))
    return splits


def through_endpoint(url: str) -> calibrant.Comparison:
    splits, prompt = domains(), "Which topic is this about? {text}"
    labels = sorted(set(splits["val"]["label"]))
    return calibrant.compare("SmolLM2-135M-Instruct", endpoint=url, prompt=prompt, labels=labels, **splits)


def zero_shot() -> calibrant.Comparison:
    splits = {
        name: pd.concat(rows[rows["label"] == label][:count] for label in FEW)
        for (name, rows), count in zip(domains().items(), (12, 8), strict=True)
    }
    prompt = "This request is about {label}."
    return calibrant.compare("facebook/bart-large-mnli", prompt=prompt, labels=FEW, **splits)


if __name__ == "__main__":
    result = through_endpoint(sys.argv[1]) if sys.argv[1:] else zero_shot()
    scores = {name: result.results["methods"][name]["metrics"]["test"] for name in result.predictors}
    rows = ([name, interval(one["nll"]), interval(one["accuracy"])] for name, one in scores.items())
    print(table(["Method", "NLL", "Accuracy"], rows), f"Selected: {result.selected}", sep="\n\n")
