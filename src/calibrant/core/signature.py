"""A public function's flat arguments, from a signature that names groups of options."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

from calibrant.core.encodings import text_encoding
from calibrant.core.options import Option, Options

T = TypeVar("T")
_EMPTY = inspect.Parameter.empty


@dataclass(frozen=True)
class Argument:
    """`group` is the parameter that takes it, if it is a field of one."""

    parameter: inspect.Parameter
    option: Option
    topic: str | None
    group: str | None


def public(*, without: Collection[str] = ()) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Give callers each group's fields as keyword arguments, but for those in `without`, which keep their defaults.

    The function gets the groups whole. Its `encoding`, if it has one, applies to every file that it reads.
    """

    def flatten(function: Callable[..., T]) -> Callable[..., T]:
        own = inspect.signature(function)
        groups = {name: one.annotation for name, one in own.parameters.items() if _is_group(one.annotation)}
        arguments = [
            one
            for part in own.parameters.values()
            for one in _arguments(part)
            if one.parameter.name not in without
        ]
        flat = own.replace(parameters=[one.parameter for one in arguments])

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> T:
            try:
                given = flat.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            sorted_out: dict[str | None, dict[str, Any]] = {name: {} for name in (None, *groups)}
            for one in arguments:
                if one.parameter.name in given:
                    sorted_out[one.group][one.parameter.name] = given[one.parameter.name]
            with text_encoding(given.get("encoding")):
                return function(
                    **sorted_out[None], **{name: kind(**sorted_out[name]) for name, kind in groups.items()}
                )

        described = "".join(
            f"{one.parameter.name}: {one.option.help}\n" for one in arguments if one.option.help
        )
        call.__doc__ = f"{inspect.getdoc(function)}\n\n{described}"
        vars(call).update(__signature__=flat, arguments=arguments)
        return call

    return flatten


def _is_group(kind: Any) -> bool:
    return inspect.isclass(kind) and issubclass(kind, Options)


def _arguments(parameter: inspect.Parameter) -> list[Argument]:
    if not _is_group(group := parameter.annotation):
        return [_argument(parameter, None, None)]
    found = []
    for name, field in inspect.signature(group).parameters.items():
        if name not in getattr(group, "fixed", ()):
            found.append(_argument(field, group.topic, parameter.name))
    return found


def _argument(parameter: inspect.Parameter, topic: str | None, group: str | None) -> Argument:
    if parameter.annotation is _EMPTY:  # A method's `self`.
        return Argument(parameter, Option("", "", "python"), topic, group)
    kind, option = get_args(parameter.annotation)
    return Argument(parameter.replace(annotation=kind), option, topic, group)
