"""Made-up results, in the shape that `compare` and `evaluate` write."""

import random
from functools import partial

from calibrant import report
from calibrant.scoring import page

render, summary, table, notebook_html = (
    partial(view, page) for view in (report.render, report.summary, report.table, report.notebook_html)
)

SCALINGS = ("map", "temperature", "platt", "beta", "quadratic", "vector", "matrix", "dirichlet")
POSTERIORS = ("laplace", "sghmc", "sgld", "swag", "variational", "head-ensemble", "bootstrap", "mc-dropout")
METHODS = (*SCALINGS, *POSTERIORS, "mc-dropout-full", "stack")
LAYERS = [f"encoder.layer.{depth}" for depth in range(6)]


def estimate(value, half_width):
    return {"value": value, "low": value - half_width, "high": value + half_width}


def metrics(task, nll):
    if task == "regression":
        rest = {"rmse": 4321.5, "crps": 2100.0, "coverage_50": 0.48, "coverage_90": 0.88, "aurc": 1.2e7}
    else:
        rest = {"accuracy": 1 - nll / 4, "ece": nll / 9, "brier": nll / 3, "macro_f1": 0.9, "aurc": 0.01}
    return {key: estimate(value, value / 50) for key, value in {"nll": nll, **rest}.items()}


def method(name, task, shift):
    rng = random.Random(name)
    gain = {"map": 0, "stack": 0.05, "mc-dropout": -0.01}.get(name, rng.uniform(0.002, 0.012))
    nlls = {"val": 0.29, "test": 0.28, shift: 0.9}
    diagnostics = {"temperature": 0.87}
    if name in ("sghmc", "sgld"):
        diagnostics = {"r_hat": 1.02 if name == "sghmc" else 1.2, "ess": 212.4}
    if name == "stack":
        members = [{"layer": layer, "kind": kind} for layer in LAYERS for kind in ("probe", "neighbours")]
        members.append({"layer": "model", "kind": "logits"})
        diagnostics = {"members": [member | {"weight": rng.uniform(0, 0.2)} for member in members]}
    passes = 20 if name == "mc-dropout-full" else 1
    return {
        "status": "ok",
        "reason": None,
        "summary": f"What {name} does.",
        "settings": {"draws": 64},
        "fit_seconds": 0.0 if name == "map" else 10 ** rng.uniform(-1.5, 1.3),
        "predict_seconds": passes * 9 + (name != "map") * rng.uniform(0, 0.6),
        "passes": passes,
        "metrics": {split: metrics(task, nll - gain) for split, nll in nlls.items()},
        "versus_map": {split: {"nll": estimate(-gain, 0.006 * (name != "map"))} for split in nlls},
        **({} if task == "regression" else {"changed": dict.fromkeys(nlls, 97 * (name == "stack"))}),
        "diagnostics": diagnostics,
    }


def decisions(shift, ood):
    promise = {"certified": True, "rows_needed": None, "rows": 3080}
    baselines = {"default": 0.995, "max-softmax": 0.953, "energy": 0.987, "last-layer": 0.991, "irw-lof": 0.9}
    found = {
        name: {"auroc": auroc, "aupr": auroc - 0.02, "fpr95": 4 * (1 - auroc)}
        for name, auroc in baselines.items()
    }
    found["default"]["flagged"] = 0.97
    return {
        "abstention": promise
        | {"target": 0.95, "confidence": 0.9, "score": "entropy", "holdout_rows": 500}
        | {"answered": 0.92, "accuracy": 0.968, "statement": "Answers are at least 95% right."}
        | {"shifts": {shift: {"rows": 800, "answered": 0.5, "accuracy": 0.81}}},
        "sets": promise
        | {"target": 0.9, "kind": "labels", "holdout_rows": 500, "coverage": 0.91, "mean_size": 1.04}
        | {"statement": "Sets hold the true label 90% of the time."}
        | {"shifts": {shift: {"rows": 800, "coverage": 0.7, "mean_size": 1.9}}},
        "detector": promise
        | {"name": "cosine-mean", "reads": LAYERS, "false_alarm": 0.05, "val_rows": 1000, "flagged": 0.048}
        | {
            "statement": "About 5% of familiar rows are flagged.",
            "shifts": {shift: {"rows": 800, "flagged": 0.3}},
        },
        "ood": {ood: found},
        "ood_layers": {
            ood: {
                "layers": LAYERS,
                "auroc": {
                    score: [0.996 - lag * (5 - depth) ** 2 for depth in range(6)]
                    for score, lag in (("mahalanobis", 0.002), ("cosine", 0.001), ("irw", 0.006))
                },
                "best": {"score": "cosine", "layer": LAYERS[-1], "auroc": 0.996},
                "default": 0.995,
                "gap": 0.001,
            }
        },
    }


def comparison(task="multiclass", shift="reviews", ood="clinc", selected="stack", text="My card never came"):
    """Every key. `text` stands wherever the user's own words can."""
    methods = {name: method(name, task, shift) for name in METHODS}
    methods[selected] = methods.pop("stack")
    methods["hmc"] = methods["deep-ensemble"] = {"status": "skipped", "reason": "It needs more than logits."}
    methods["broken"] = {"status": "failed", "reason": text}
    stated, shares = [(b + 0.5) / 15 for b in range(2, 15)], [step / 100 for step in range(1, 101)]
    curves = {
        name: {
            "predicted": stated,
            "observed": [p**power for p in stated],
            "count": [int(1.8**b) for b in range(13)],
        }
        for name, power in (("map", 1.5), (selected, 1.05))
    }
    roles = {"train": "train", "val": "val", "test": "test", shift: "shift", ood: "ood"}
    return {
        "format": 1,
        "command": "compare",
        "task": task,
        "labels": [text, *(f"intent_{i}" for i in range(76))],
        "model": text,
        "selected": selected,
        "verdict": f"Use {selected}: it lowers test NLL from 0.2800 to 0.2300.",
        "warnings": [f"3 rows occur in both train and test, such as {text}."],
        "notes": [text],
        "seed": 0,
        "versions": {"calibrant": "0.1.0"},
        "seconds": {"encode": 61.0, "fit": 40.2, "total": 108.0},
        "splits": {
            split: {"role": role, "rows": 3080, "truncated": 0, "read": text, "base_rate_nll": 0.69}
            for split, role in roles.items()
        },
        "selection": {"folds": 5, "reference": "temperature", "reason": "Its gain is more than noise."}
        | {"beats_map": True, "keep_predictions": False},
        "methods": methods,
        "reliability": {"test": curves, shift: curves},
        "risk_coverage": {
            name: {"coverage": shares, "risk": [risk * share**6 for share in shares]}
            for name, risk in (("map", 0.07), (selected, 0.0575))
        },
        "mistakes": [
            {"row": row, "text": text, "label": text, "prediction": "card_arrival"}
            | {"confidence": 0.9996, "map_confidence": 0.99}
            for row in (12, 345)
        ],
        "thresholds": {"rule": "f1", "values": {text: 0.3}},
        **decisions(shift, ood),
    }


def without(results, *keys):
    return {key: value for key, value in results.items() if key not in keys}


def evaluation(labelled=True):
    results = without(comparison(), "selection", "ood", "ood_layers", "thresholds") | {"command": "evaluate"}
    results["splits"] = {"test": results["splits"]["test"]}
    results["methods"] = {
        name: {"status": "ok", "reason": None}
        | {
            part: {"test": results["methods"][name][part]["test"]}
            for part in ("metrics", "versus_map")
            if labelled
        }
        for name in ("map", "stack")
    }
    for rule in ("abstention", "sets", "detector"):
        results[rule]["shifts"] = {}
    results["drift"] = {"rows": 3080, "drifted": True, "level": 0.01, "p_value": 2e-9, "flagged": 0.2}
    results["drift"] |= {"p_values": {"ood_score": 1e-9}, "distances": {"ood_score": 0.31}}
    results["drift"] |= {"expected_flagged": 0.05, "statement": "These rows differ from the validation rows."}
    if labelled:
        return results
    results["abstention"]["accuracy"] = results["sets"]["coverage"] = None
    return without(results, "reliability", "risk_coverage", "mistakes")
