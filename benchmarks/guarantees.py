"""How often the guarantees hold, on the Banking77 model's real outputs.

    python benchmarks/guarantees.py

The 4,080 rows that the model never trained on stand for the world. Each draw samples val and holdout from
them with replacement, so a policy's true accuracy and coverage are exactly what it scores on all of them.
"""

from dataclasses import replace

import numpy as np
import torch
from ood import banking77

from calibrant.core.encoded import Encoded
from calibrant.core.likelihood import Categorical
from calibrant.core.task import Task
from calibrant.decisions import Detector, Targets, assess_drift, assess_policy, fit_detector, fit_policy
from calibrant.decisions.ood.aggregators import Statistic
from calibrant.decisions.ood.detector import Layerwise
from calibrant.decisions.sets import conformal_quantile

DRAWS = 200
SETTINGS = ((0.95, 100), (0.95, 250), (0.95, 500), (0.95, 2000), (0.98, 500), (0.98, 2000))


def rethresholded(detector: Detector, val: Encoded) -> Detector:
    """The detector with this draw's threshold. No draw changes its scores, so `features` stores them."""
    scores = val.features[:, 0].double()
    stored = Layerwise(
        {"features": Statistic("mean")}, torch.zeros(1), torch.ones(1), Statistic("mean"), True
    )
    threshold = conformal_quantile(scores, 1 - detector.false_alarm)
    return replace(detector, scoring=stored, threshold=threshold, rows=len(val), usual=scores)


def draw(task: Task, world: Encoded, detector: Detector, accuracy: float, rows: int, seed: int) -> dict:
    predict, generator = Categorical().point, torch.Generator().manual_seed(seed)
    val, holdout, fresh = (
        world.take(torch.randint(len(world), (rows,), generator=generator)) for _ in range(3)
    )
    policy = fit_policy(
        task,
        Targets(min_accuracy=accuracy, set_coverage=accuracy),
        detector=rethresholded(detector, val),
        val=val,
        val_prediction=predict(val.logits),
        holdout=holdout,
        holdout_prediction=predict(holdout.logits),
        seed=seed,
    )
    results = assess_policy(policy, task, (world, predict(world.logits)), {})
    abstention = results["abstention"]
    return {
        "Certified": abstention["certified"],
        "Missed": abstention["accuracy"] is not None and abstention["accuracy"] < accuracy,
        "Answered": abstention["answered"],
        "Set coverage": results["sets"]["coverage"],
        "Set size": results["sets"]["mean_size"],
        "Flagged": results["detector"]["flagged"],
        "False drift": assess_drift(policy, fresh, predict(fresh.logits))["drifted"],
    }


def main() -> None:
    pair = banking77()
    detector = fit_detector(pair.task, pair.train, pair.val, Targets(), seed=0)
    unseen = (pair.val, pair.test)
    world = Encoded(
        logits=torch.cat([rows.logits for rows in unseen]),
        features=torch.cat([detector.score(rows) for rows in unseen]).float()[:, None],
        targets=torch.cat([rows.y for rows in unseen]),
    )
    for index, (accuracy, rows) in enumerate(SETTINGS):
        draws = [draw(pair.task, world, detector, accuracy, rows, seed) for seed in range(DRAWS)]
        means = {key: np.mean([found[key] for found in draws]) for key in draws[0]}
        if index == 0:
            print("| Target | Rows |", " | ".join(means), "|\n" + "|---" * (len(means) + 2) + "|")
        print(f"| {accuracy} | {rows:,} |", " | ".join(f"{mean:.3f}" for mean in means.values()), "|")


if __name__ == "__main__":
    main()
