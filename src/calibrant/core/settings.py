"""Checks on the values that users pass as settings."""

import math
from collections.abc import Callable, Iterable
from dataclasses import field, fields, is_dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any

from calibrant.core.errors import InputError, unknown_name


def check_number(name: str, value: object, *, below: float = math.inf, optional: bool = False) -> None:
    """Refuse anything but a number above 0 and under `below`, or `None` if that is allowed."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise InputError(f"{name} is {value!r}. Give a number above 0{limit}.")


def check_count(name: str, value: object, *, least: int = 1, optional: bool = False) -> None:
    """Refuse anything but a whole number of at least `least`, or `None` if that is allowed."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}. Give a whole number of at least {least}.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} is {value!r}. Give true or false.")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if value not in (known := list(choices)):
        raise unknown_name(name, value, known)


def checked(default: Any, check: Callable[..., None], **limits: Any) -> Any:
    """A dataclass field with its own check, which `check_fields` runs. A default of None makes it optional."""
    limits |= {"optional": True} if default is None else {}
    return field(default=default, metadata={"check": partial(check, **limits)})


def check_fields(settings: Any) -> None:
    """A subclass that only gives a field another default keeps its check."""
    for kind in filter(is_dataclass, type(settings).__mro__):
        for setting in fields(kind):
            if check := setting.metadata.get("check"):
                check(setting.name, getattr(settings, setting.name))
