"""The list of methods, which needs neither torch nor pandas."""

from typing import Any

from calibrant.methods.registry import ENTRIES


def list_methods() -> list[dict[str, Any]]:
    """Each method's `name`, `class`, `summary`, `needs`, `tasks`, `default` and `keeps_predictions`."""
    return [
        {
            "name": entry.name,
            "class": entry.class_name,
            "summary": entry.summary,
            "needs": entry.needs,
            "tasks": list(entry.tasks),
            "default": entry.default,
            "keeps_predictions": entry.keeps_predictions,
        }
        for entry in ENTRIES.values()
    ]
