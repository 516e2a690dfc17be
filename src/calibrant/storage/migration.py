"""Rewrite the JSON tree of an older format as today's, one record at a time and by its tag."""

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


# For each format, what turns its records into those of the next.
_STEPS: dict[int, dict[str, Callable[[Tree], Tree]]] = {1: {"policy": _policy_of_rules}}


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
