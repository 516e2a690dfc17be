"""Types and small conversions that the public functions share."""

import os
from typing import Any

PathLike = str | os.PathLike[str]


def as_list(values: Any) -> list[Any]:
    """An argument that takes one value or several."""
    return [] if values is None else list(values) if isinstance(values, list | tuple) else [values]
