"""Find out how far to trust a trained model, and ship honest probabilities.

The public API is listed in `__init__.pyi`. Names load on first use, so importing this does not import torch.
"""

import ast
import importlib
from pathlib import Path
from typing import Any

_MODULES = {
    alias.name: line.module
    for line in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(line, ast.ImportFrom)
    for alias in line.names
}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("calibrant")
    if name not in _MODULES:
        raise AttributeError(f"module 'calibrant' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
