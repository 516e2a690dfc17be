"""The keys that every command's results share."""

import math
import platform
from importlib import metadata
from typing import Any

RESULTS_FORMAT = 1
Results = dict[str, Any]


def header(command: str, seed: int) -> Results:
    """The keys of every command, but for `verdict` and `seconds`. The last three are for it to replace."""
    versions = {name: metadata.version(name) for name in ("calibrant", "torch", "transformers")}
    return {
        "format": RESULTS_FORMAT,
        "command": command,
        "seed": seed,
        "versions": versions | {"python": platform.python_version()},
        "model": None,
        "notes": [],
        "warnings": [],
    }


def strict(value: Any) -> Any:
    """Plain JSON values: lists for tuples, Python's own numbers, and None for what is not finite."""
    if isinstance(value, dict):
        return {str(key): strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    if hasattr(value, "tolist"):
        return strict(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
