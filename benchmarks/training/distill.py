"""Three fine-tuned teachers into one student, and the three rules with and without a corrupted teacher.

python -m benchmarks.training.distill OUT

Finished runs in OUT are read, not repeated.
"""

import json
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import calibrant
from benchmarks.common.data import DATA, clinc150
from calibrant.models import TextInputs, open_model

BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
METRICS = ["accuracy", "recall_at_90_precision", "nll", "ece"]
SEEDS = (0, 1, 2)
COMMON = {"freeze_embeddings": True, "learning_rate": 5e-4}
STUDENT = {"blocks": 2}
SMALL = {"blocks": 1, "head": "pooled", "epochs": 1}


def splits() -> dict[str, pd.DataFrame]:
    """The 30 intents of CLINC150's two finance domains. Train is shuffled."""
    domains = json.loads((DATA / "clinc150/domains.json").read_text(encoding="utf-8"))
    intents, whole = domains["banking"] + domains["credit_cards"], clinc150()
    rows = {name: whole[name][whole[name].label.isin(intents)] for name in ("train", "val", "test")}
    return rows | {"train": rows["train"].sample(frac=1, random_state=0)}


def teachers(root: Path) -> list[Path]:
    """Three fine-tuned models, each on its own third of train."""
    rows, folders = splits(), [root / f"teacher-{number}" for number in (1, 2, 3)]
    for number, folder in enumerate(folders):
        if not (folder / "results.json").exists():
            recipe = {"head": "pooled", "epochs": 2, "batch_size": 16, "learning_rate": 1.5e-4}
            data = {"train": rows["train"][number::3], "val": rows["val"]}
            calibrant.finetune(
                BACKBONE, **data, **recipe, freeze_embeddings=True, eval_every=1000, seed=number, out=folder
            )
    return folders


def corrupted(teacher: Path) -> Path:
    """A copy that gives a random third of the intents each other's names."""
    folder = teacher.with_name("corrupted")
    shutil.copytree(teacher, folder, dirs_exist_ok=True)
    config = json.loads((teacher / "config.json").read_text(encoding="utf-8"))
    names = config["id2label"]
    chosen = np.random.default_rng(0).permutation(list(names))[: len(names) // 3].tolist()
    names |= {place: names[other] for place, other in zip(chosen, chosen[1:] + chosen[:1], strict=True)}
    config["label2id"] = {name: int(place) for place, name in names.items()}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


def distilled(out: Path, panel: list[Path], count: int, options: dict) -> pd.DataFrame:
    """Test scores of every model, after a run on the texts of `count` train rows."""
    if not (out / "results.json").exists():
        torch.set_num_threads(1)
        rows = splits()
        data = {"unlabelled": rows["train"][["text"]][:count], "val": rows["val"], "test": rows["test"]}
        calibrant.distill(BACKBONE, teacher=panel, **data, **COMMON, **options, out=out)
    methods = json.loads((out / "results.json").read_text(encoding="utf-8"))["methods"]
    scores = {
        name: {key: m["metrics"]["test"][key]["value"] for key in METRICS} for name, m in methods.items()
    }
    return pd.DataFrame.from_dict(scores, orient="index")


def cpu_milliseconds(folders: dict[str, Path]) -> dict[str, float]:
    """Process time for a test row on one thread, tokenising included. The models take turns, 100 rows each."""
    torch.set_num_threads(1)
    texts = splits()["test"].text.sample(300, random_state=0).tolist()
    models, seconds = {name: open_model(path) for name, path in folders.items()}, dict.fromkeys(folders, 0.0)
    for model in models.values():
        model.encode(TextInputs(texts[:8]), layers=(), cache=False)
    for first, (name, model) in product(range(0, len(texts), 100), models.items()):
        start = time.process_time()
        model.encode(TextInputs(texts[first : first + 100]), layers=(), cache=False)
        seconds[name] += time.process_time() - start
    return {name: 1000 * spent / len(texts) for name, spent in seconds.items()}


def show_student(scores: pd.DataFrame, folder: Path, panel: list[Path]) -> None:
    costs = cpu_milliseconds({"student": folder} | {teacher.name: teacher for teacher in panel})
    each = [costs[teacher.name] for teacher in panel]
    print(scores.assign(cpu_ms=pd.Series(costs | {"ensemble": sum(each)})).round(4).to_string())
    print(f"Share of the ensemble's accuracy: {scores.accuracy['student'] / scores.accuracy['ensemble']:.4f}")
    print(f"Share of the cheapest teacher's cost: {costs['student'] / min(each):.3f}")


def show_rules(runs: dict[tuple[str, str, int], pd.DataFrame]) -> None:
    students = pd.DataFrame.from_dict({key: run.loc["student"] for key, run in runs.items()}, orient="index")
    print(students.groupby(level=[0, 1]).agg(["mean", "std"]).round(4).to_string())
    print(runs["corrupted", "govern", 0].drop("student").round(4).to_string())


def main(root: Path) -> None:
    sound = teachers(root)
    panels = {"sound": sound, "corrupted": [*sound[:2], corrupted(sound[2])]}
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        student = pool.submit(
            distilled, root / "student", sound, 3000, STUDENT | {"train": splits()["train"]}
        )
        runs = {
            (name, rule, seed): pool.submit(
                distilled, root / f"{name}-{rule}-{seed}", panel, 2048, SMALL | {"rule": rule, "seed": seed}
            )
            for seed, (name, panel), rule in product(SEEDS, panels.items(), ("govern", "mean", "median"))
        }
    show_student(student.result(), root / "student", sound)
    show_rules({key: run.result() for key, run in runs.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
