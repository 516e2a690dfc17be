"""CARBS against random search and TPE at equal total cost, on a synthetic scaling problem and a real one.

python -m benchmarks.training.tune synthetic|mlp OUT [--seeds 10] [--first-seed 0]

Each search is saved in OUT, and is not run again. All three have the same bounds and the same cap on a trial's
cost. Random search and TPE are told for free when a draw is over the cap; CARBS must learn that, and pays for
trials over the cap, which do not count. The trial that would overrun the budget ends the search.
"""

import argparse
import json
import time
from functools import cache
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
from scipy import special, stats

from benchmarks.common.data import DATA
from calibrant import CARBSSampler
from calibrant.search.carbs import CHEAP_QUANTILE
from calibrant.search.front import Observation, find_front, front_line

BUDGET = 20  # in trials at the cap
SEARCHES = ("carbs", "random", "tpe")


class Synthetic:
    """Loss N^−a + D^−b at cost N·D, so the best N grows as cost^(b/(a + b)).

    It is raised by 1% noise, and by missing the best rate, which falls with N, or the best decay.
    """

    a, b = 0.5, 0.25
    cap, worst, size = 1e8, 0.5, "n"

    def __init__(self):
        self.space = {
            "n": {"start": 300, "low": 10, "high": 1e5},
            "d": {"start": 300, "low": 100, "high": 1e7},
            "rate": {"start": 1e-3, "low": 1e-5, "high": 1e-1},
            "decay": {"start": 1e-2, "low": 1e-4, "high": 1},
        }

    def cost(self, n, d, **_):
        return n * d

    def run(self, generator, n, d, rate, decay):
        """The loss that the search sees, and the one without noise."""
        miss = np.log10(rate / (0.02 * n**-0.3)) ** 2 + np.log10(decay / 0.05) ** 2 / 2
        loss = (n**-self.a + d**-self.b) * (1 + 0.2 * miss)
        return loss * np.exp(0.01 * generator.standard_normal()), loss


class MLP:
    """One hidden ReLU layer on the Statlog satellite data, by SGD with momentum. The cost is multiply-adds."""

    cap, worst, size, batch = 5e8, 0.6, "width", 64

    def __init__(self):
        self.space = {
            "width": {"start": 16, "low": 8, "high": 256, "step": 1},
            "steps": {"start": 200, "low": 50, "high": 5000, "step": 1},
            "rate": {"start": 0.03, "low": 1e-3, "high": 1},
            "friction": {"start": 0.1, "low": 0.01, "high": 1},
            "decay": {"start": 1e-4, "low": 1e-6, "high": 1e-2},
        }

    def cost(self, width, steps, **_):
        return 3 * (36 + 6) * width * self.batch * steps

    def run(self, generator, width, steps, rate, friction, decay):
        """The NLL on val, and on test."""
        (x, y), *held = satellite()
        weights = [
            generator.standard_normal(shape, np.float32) / shape[0] ** 0.5
            for shape in ((37, width), (width, 6))
        ]
        weights.append(np.zeros(6, np.float32))
        velocities = [np.zeros_like(weight) for weight in weights]
        first, second, bias = weights
        with np.errstate(all="ignore"):
            for step, rows in enumerate(generator.integers(len(x), size=(steps, self.batch))):
                inputs = x[rows]
                hidden = np.maximum(inputs @ first, 0)
                logits = hidden @ second + bias
                odds = np.exp(logits - logits.max(1, keepdims=True))
                error = (odds / odds.sum(1, keepdims=True) - y[rows]) / self.batch
                gradients = inputs.T @ (error @ second.T * (hidden > 0)), hidden.T @ error, error.sum(0)
                for weight, velocity, gradient in zip(weights, velocities, gradients, strict=True):
                    velocity *= 1 - friction
                    velocity += gradient + decay * weight
                    weight -= rate * (1 - step / steps) * velocity
            scores = [special.log_softmax(np.maximum(x @ first, 0) @ second + bias, 1) * y for x, y in held]
        return [float(-score.sum(1).mean()) for score in scores]


@cache
def satellite():
    """Standardised inputs with a column of ones, and one-hot labels, for train, val and test."""
    table = pd.read_csv(DATA / "uci_classification" / "satimage.tsv.gz", sep="\t").sample(
        frac=1, random_state=0
    )
    y = pd.get_dummies(table.pop("target")).to_numpy(np.float32)
    x = ((table - table[:3435].mean()) / table[:3435].std()).assign(one=1).to_numpy(np.float32)
    return list(zip(np.split(x, [3435, 4935]), np.split(y, [3435, 4935]), strict=True))


def search(problem, name, seed):
    sampler = {
        "carbs": CARBSSampler(problem.space, max_cost=problem.cap, seed=seed),
        "random": optuna.samplers.RandomSampler(seed),
        "tpe": optuna.samplers.TPESampler(seed=seed, multivariate=True),
    }[name]
    study, ranges = optuna.create_study(sampler=sampler), CARBSSampler(problem.space)
    study.enqueue_trial({key: given["start"] for key, given in problem.space.items()})
    generator, spent, trials = np.random.default_rng(seed), 0, []
    while True:
        trial, start = study.ask(), time.process_time()
        settings = ranges.suggest(trial)
        seconds, cost = time.process_time() - start, problem.cost(**settings)
        if cost > problem.cap and name != "carbs":
            study.tell(trial, np.inf)
            continue
        if (spent := spent + cost) > BUDGET * problem.cap:
            return trials
        seen, true = np.nan_to_num(problem.run(generator, **settings), nan=np.inf, posinf=np.inf).tolist()
        trial.set_user_attr("cost", cost)
        study.tell(trial, seen)
        trials.append({"settings": settings, "cost": cost, "seen": seen, "true": true, "seconds": seconds})


def judge(problem, trials):
    """Trials are chosen by the loss that the search saw, and scored by the one that it did not."""
    valid = [trial for trial in trials if trial["cost"] <= problem.cap and np.isfinite(trial["seen"])]

    def chosen(limit):
        affordable = [trial for trial in valid if trial["cost"] <= limit]
        return min(affordable, key=lambda trial: trial["seen"])["true"] if affordable else problem.worst

    runs = [Observation(tuple(trial["settings"].values()), -trial["seen"], trial["cost"]) for trial in valid]
    front, column = find_front(runs, CHEAP_QUANTILE), list(problem.space).index(problem.size)
    law = front_line([group.cost for group in front], np.log10([group.point[column] for group in front]))
    limits = problem.cap * np.logspace(-2, 0, 41)
    return {
        "best": chosen(problem.cap),
        "front": np.mean([min(chosen(limit), problem.worst) for limit in limits]),
        "exponent": np.nan if law is None else law["value"],
        "trials": len(trials),
        "over_cap": sum(trial["cost"] > problem.cap for trial in trials),
        "ms": 1000 * np.mean([trial["seconds"] for trial in trials]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=("synthetic", "mlp"))
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    problem = {"synthetic": Synthetic, "mlp": MLP}[arguments.problem]()
    arguments.out.mkdir(parents=True, exist_ok=True)
    rows = {}
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        for name in SEARCHES:
            path = arguments.out / f"{arguments.problem}-{name}-{seed}.json"
            if not path.exists():
                path.write_text(json.dumps(search(problem, name, seed)))
            rows[name, seed] = judge(problem, json.loads(path.read_text()))
    table = pd.DataFrame(rows).T
    print(table.groupby(level=0).agg(["mean", "sem"]).T.to_string(float_format="{:.4f}".format))
    for other in SEARCHES[1:]:
        for score in ("best", "front"):
            ours, theirs = table.loc["carbs", score], table.loc[other, score]
            p = stats.mannwhitneyu(ours, theirs).pvalue
            print(
                f"{score}: CARBS beats {other} on {(ours < theirs).sum()} of {len(ours)} seeds (p = {p:.2g})"
            )


if __name__ == "__main__":
    main()
