"""`single-pass` beside sampling of the same posterior, temperature scaling and last-layer Laplace.

    python -m benchmarks.methods.single_pass OUT banking77 | digits | uci
    python -m benchmarks.methods.single_pass OUT gpt2 --model FOLDER    # fine-tuned on GoEmotions

Predictors and test predictions are kept in OUT, so a run resumes, and `--fit-only` stops before the test rows.
Times are CPU seconds of the process. Intervals are 95%, and differences are paired.
"""

import argparse
import json
import time
from pathlib import Path

import pandas as pd
import torch

import calibrant
from benchmarks.common.timing import interval
from benchmarks.methods import single_pass_cases as cases
from calibrant.core.prediction import Prediction
from calibrant.core.task import Task
from calibrant.metrics import Scorer

SAMPLED = "laplace-blocks"


def methods_of(case: cases.Case) -> dict[str, object]:
    return {
        "map": "map",
        "temperature": "temperature",
        "laplace": "laplace",
        "single-pass": calibrant.SinglePass(blocks=case.blocks),
        SAMPLED: calibrant.LaplaceBlocks(blocks=case.blocks, draws=case.draws),
    }


def fitted(case: cases.Case, method: object, folder: Path) -> calibrant.Predictor:
    if not folder.exists():
        train = None if method in ("map", "temperature") and case.task != "regression" else case.train
        options = {"train": train, "val": case.val, "task": case.task, "detector": "none", "device": "cpu"}
        calibrant.fit(case.model, method, **options).save(folder)
    return calibrant.load(folder, model=case.model, device="cpu")


def predicted(case: cases.Case, predictor: calibrant.Predictor, path: Path) -> tuple[Prediction, float]:
    if not path.exists():
        start = time.process_time()
        frame = predictor.predict(case.test[0])
        frame.assign(seconds=time.process_time() - start).to_parquet(path)
    frame = pd.read_parquet(path)
    if case.task == "regression":
        mean, variance = (
            torch.tensor(column.to_numpy())[:, None] for column in (frame.prediction, frame["std"] ** 2)
        )
        return Prediction(mean, variance[:, 0], variance=variance), frame.seconds[0]
    probs = torch.tensor(frame.filter(regex="^p_").to_numpy())
    return Prediction(probs, torch.tensor(frame.entropy.to_numpy())), frame.seconds[0]


def run(case: cases.Case, out: Path, fit_only: bool) -> None:
    predictors = {name: fitted(case, method, out / name) for name, method in methods_of(case).items()}
    if fit_only:
        return
    scorer = Scorer(Task(case.task, tuple(predictors["map"].labels)), case.test[1])
    found = {
        name: predicted(case, predictor, out / f"{name}.parquet") for name, predictor in predictors.items()
    }
    scores = {name: scorer.score(prediction) for name, (prediction, _) in found.items()}
    table = {
        name: score.estimates
        | {"nll_minus_sampled": score.minus(scores[SAMPLED])["nll"], "seconds": found[name][1]}
        for name, score in scores.items()
    }
    (out / "results.json").write_text(json.dumps(table, indent=1))
    others = ("rmse", "coverage_90") if case.task == "regression" else ("ece", "accuracy")
    print(f"\n{out.name}: {len(case.test[1]):,} test rows, {case.draws} draws")
    print(f"| Method | NLL | Less that of {SAMPLED} | {' | '.join(others)} | Seconds |")
    for name, row in table.items():
        cells = [interval(row[key]) for key in ("nll", "nll_minus_sampled")]
        cells += [f"{row[key]['value']:.3f}" for key in others]
        print(f"| `{name}` | {' | '.join(cells)} | {row['seconds']:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="+", choices=["banking77", "gpt2", "digits", "uci"])
    parser.add_argument("--model")
    parser.add_argument("--fit-only", action="store_true")
    given = parser.parse_args()
    builders = {
        "banking77": lambda: {"banking77": cases.banking77()},
        "gpt2": lambda: {"gpt2": cases.gpt2(given.model)},
        "digits": lambda: {"digits": cases.digits(given.out / "vit")},
        "uci": lambda: {name: cases.uci(name) for name in cases.UCI},
    }
    for chosen in given.cases:
        for label, built in builders[chosen]().items():
            run(built, given.out / label, given.fit_only)
