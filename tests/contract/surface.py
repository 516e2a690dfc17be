"""What users' programs can see: names, arguments, flags, result keys and columns.

`python -m tests.contract.surface FILE` records them. released.json is that record of commit 789299e.
"""

import inspect
import json
import sys
import tempfile
from pathlib import Path

import pandas as pd

import calibrant
from calibrant.cli.app import app
from tests.commands.answer import toys
from tests.commands.fuse.worlds import table
from tests.tiny_models import tiny_classifier
from tests.training.samples import rows

# Below these keys come names from the data, or whatever a method found.
_FREE = ("diagnostics", "settings", "values", "versions", "ood", "p_values", "distances")


def arguments():
    """Each public callable's parameters, as [kind, default]."""
    found = {name: getattr(calibrant, name) for name in calibrant.__all__}
    for name in ("InputError", "Predictor", "Result", "Comparison"):
        kind = found.pop(name)
        members = inspect.getmembers(kind, inspect.isfunction)
        found |= {f"{name}.{key}": member for key, member in members if not key.startswith("_")}
    return {
        name: {
            key: [part.kind.name, "required" if part.default is part.empty else repr(part.default)]
            for key, part in inspect.signature(function).parameters.items()
        }
        for name, function in found.items()
    }


def flags(group=app, path=()):
    """Each command's flags and positional arguments, as [whether required, whether repeatable]."""
    found = {}
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        if hasattr(command, "commands"):
            found |= flags(command, (*path, name))
            continue
        places = iter(range(9))
        found[" ".join((*path, name))] = {
            one.opts[0] if one.opts[0].startswith("-") else str(next(places)): [one.required, one.multiple]
            for one in command.params
        }
    return found


def keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)} | {path}
    if not isinstance(value, dict) or path.rpartition(".")[2] in _FREE:
        return {path}
    return {key for name, item in value.items() for key in keys(item, f"{path}.{name}".lstrip("."))} | {path}


def outputs(folder):
    """The result keys, and the columns of the table and the predictions, of a small run of each kind."""
    model = tiny_classifier(folder / "model", labels=("ant", "bee", "cow"))
    val, test = rows(240), rows(80, 1)
    partly = rows(300, 2).assign(label=lambda frame: frame["label"].where(frame.index % 2 == 0))
    rules = {
        "min_accuracy": 0.5,
        "set_coverage": 0.8,
        "shift": {"other": test},
        "ood": {"odd": test[["text"]]},
    }
    compared = calibrant.compare(model, val=val, test=test, methods="laplace", select="laplace", **rules)
    questions = pd.DataFrame(toys.rows(60, each=2)).assign(answers="w1")
    answered = calibrant.answer(toys.saved(folder / "reader"), val=questions, methods="map", min_accuracy=0.5)
    fused = calibrant.fuse(gold=table(24, 0), cheap=table(50, 1, 0.15), test=table(30, 2))
    quick = {"blocks": 1, "epochs": 1, "out": folder / "student"}
    distilled = calibrant.distill(model, teacher=model, unlabelled=test[["text"]], val=val, **quick)
    results = {
        "compare": (compared, test),
        "answer": (answered, questions),
        "fuse": (fused, table(5, 3)),
        "distill": (distilled, test),
        "evaluate": (calibrant.evaluate(compared.best, test), None),
        "evaluate fuse": (calibrant.evaluate(fused.best, table(30, 2)), None),
        "audit errors": (calibrant.audit_errors(compared.best, partly), None),
    }
    found = {}
    for name, (result, data) in results.items():
        found[name] = {"keys": sorted(keys(result.results) - {""}), "table": list(result.table.columns)}
        if data is not None:
            found[name]["predict"] = list(result.best.predict(data[:3]).columns)
            found[name]["predictions"] = list(result.predictions(result.selected).columns)
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record = {"arguments": arguments(), "flags": flags(), "outputs": outputs(Path(scratch))}
    parts = (
        f' "{part}": {{\n'
        + ",\n".join(f'  "{name}": {json.dumps(one)}' for name, one in entries.items())
        + "\n }"
        for part, entries in record.items()
    )
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(parts) + "\n}\n")
