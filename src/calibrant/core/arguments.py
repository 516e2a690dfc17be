"""Types and small conversions that the public functions share."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

PathLike = str | os.PathLike[str]
P = ParamSpec("P")
T = TypeVar("T")


def as_list(values: Any) -> list[Any]:
    """An argument that takes one value or several."""
    return [] if values is None else list(values) if isinstance(values, list | tuple) else [values]


def as_names(names: str | Sequence[str] | None) -> tuple[str, ...]:
    """An argument that takes a list of names, or one string with commas."""
    return tuple(map(str.strip, names.split(","))) if isinstance(names, str) else tuple(map(str, names or ()))


def decoding(function: Callable[P, T]) -> Callable[P, T]:
    """Apply the function's `encoding` argument to every file that it reads."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        from calibrant.core.encodings import text_encoding

        with text_encoding(cast(str | None, kwargs.get("encoding"))):
            return function(*args, **kwargs)

    return run
