"""Rewrite the JSON tree of an older format as today's, one record at a time and by its tag."""

import math
from collections.abc import Callable
from typing import Any

Tree = dict[str, Any]


def _policy_of_rules(old: Tree) -> Tree:
    thresholds = old["thresholds"] and {"$record": "thresholds", "values": old["thresholds"]}
    drift = {"$record": "drift"} | {
        key: old[key] for key in ("usual", "likeness", "mean_confidence") if key in old
    }
    rules = (thresholds, old["abstention"], old["sets"], old["detector"], drift)
    return {"$record": "policy", "task": old["task"], "rules": [rule for rule in rules if rule]}


def _record(tag: str, **parts: Any) -> Tree:
    return {"$record": tag, **parts}


def _package(old: Tree, source: Tree, predictor: Tree, baseline: Tree | None, policy: Tree) -> Tree:
    source = {"task": policy["task"], "columns": old["columns"], "references": old["models"]} | source
    return _record(
        "package", source=source, method=old["method"], predictor=predictor, baseline=baseline, policy=policy
    )


def _from_compare(old: Tree) -> Tree:
    source = _record("choice-source" if old["task"].get("options") else "classifier-source")
    if old["scores"] is not None:
        source = _record("scores-source", kind=old["scores"])
    return _package(old, source, old["predictor"], old["baseline"], old["policy"])


def _from_answer(old: Tree) -> Tree:
    """It kept nothing to test drift against, and its threshold was on the log odds."""
    score, rules = dict(old["score"]), []
    score["members"] = score.pop("uses_members", False) * (len(old["models"]) - 1)
    if certificate := old["certificate"]:
        cut = certificate["threshold"]
        certificate = certificate | {"threshold": None if cut is None else (1 + math.tanh(cut / 2)) / 2}
        rules.append(_record("abstention", score="confidence", certificate=certificate))
    task = _record("task", kind="binary", labels=["wrong", "right"], judged="question-answering")
    source = _record(
        "answers-source",
        asking=old["reading"],
        judge=old["judge"],
        passes=score.get("dropout_passes", 0),
        seed=old["seed"],
    )
    baseline = _record("unchanged", likelihood=_record("bernoulli"))
    return _package(old, source, score, baseline, _record("policy", task=task, rules=rules))


def _from_fuse(old: Tree) -> Tree:
    source = (
        _record("model-features-source")
        if old["models"]
        else _record("numbers-source", names=old["features"])
    )
    drift = _record("drift", usual={"$dict": [["distance", old["usual"]]]}, likeness=old.get("likeness", 0.0))
    fused, policy = (
        _record("fused", classifier=old["classifier"]),
        _record("policy", task=old["task"], rules=[drift]),
    )
    return _package(old, source | {"scaling": old["scaling"]}, fused, None, policy)


def _question_columns(old: Tree) -> Tree:
    return _record(
        "columns", text=old["question"], text_pair=old["context"], label=old["answer"], group=old["group"]
    )


# For each format, what turns its records into those of the next.
_STEPS: dict[int, dict[str, Callable[[Tree], Tree]]] = {
    1: {
        "policy": _policy_of_rules,
        "package": _from_compare,
        "qa-package": _from_answer,
        "fusion-package": _from_fuse,
        "qa-columns": _question_columns,
    }
}


def migrate(tree: Tree, saved: int, current: int) -> Tree:
    for number in range(saved, current):
        tree = _rewritten(tree, _STEPS[number])
    return tree


def _rewritten(tree: Any, steps: dict[str, Callable[[Tree], Tree]]) -> Any:
    """A record's parts are rewritten before it is."""
    if isinstance(tree, list):
        return [_rewritten(item, steps) for item in tree]
    if not isinstance(tree, dict):
        return tree
    tree = {key: _rewritten(item, steps) for key, item in tree.items()}
    return steps[tree["$record"]](tree) if tree.get("$record") in steps else tree
