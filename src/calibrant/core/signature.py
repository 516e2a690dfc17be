"""A public function's flat arguments, from a signature that names groups of options."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

from calibrant.core.encodings import text_encoding
from calibrant.core.options import Option, Options

T = TypeVar("T")


@dataclass(frozen=True)
class Argument:
    """`topic` is that of the group which declares it, if one does."""

    parameter: inspect.Parameter
    option: Option
    topic: str | None


class Only:
    """Goes in a group's `Annotated` type, to offer just these of its fields."""

    def __init__(self, *names: str) -> None:
        self.names = names


def public(
    *, without: Collection[str] = (), closing: str | Callable[[Any], str] = ""
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Give callers each group's fields as keyword arguments, but for those in `without`, which keep their defaults.

    The function gets the groups whole. A name that comes twice is one argument: the first describes it, and both
    get what is given. Its `encoding`, if it has one, applies to every file that it reads.

    `closing` is the command line's last line, such as "Predictions: {out}", or makes that from the result.
    """

    def flatten(function: Callable[..., T]) -> Callable[..., T]:
        own = inspect.signature(function)
        groups = {name: group for name, one in own.parameters.items() if (group := _group(one))}
        arguments: dict[str, Argument] = {}
        for one in (one for part in own.parameters.values() for one in _arguments(part)):
            if one.parameter.name not in without:
                arguments.setdefault(one.parameter.name, one)
        flat = own.replace(parameters=[one.parameter for one in arguments.values()])

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> T:
            try:
                given = {name: _plain(value) for name, value in flat.bind(*args, **kwargs).arguments.items()}
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            passed = {name: value for name, value in given.items() if name in own.parameters}
            for name, (kind, offered) in groups.items():
                passed[name] = kind(**{field: given[field] for field in offered if field in given})
            with text_encoding(given.get("encoding")):
                return function(**passed)

        described = [f"{name}: {one.option.help}\n" for name, one in arguments.items() if one.option.help]
        call.__doc__ = f"{inspect.getdoc(function)}\n\n{''.join(described)}"
        vars(call).update(__signature__=flat, arguments=list(arguments.values()), closing=closing)
        return call

    return flatten


def _plain(value: Any) -> Any:
    """Python's own number for one of NumPy's, which torch and JSON refuse."""
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0 else value


def _group(parameter: inspect.Parameter) -> tuple[type[Options], Collection[str]] | None:
    """The group that a parameter takes, if it takes one, and the fields that it offers."""
    kind, only = get_args(parameter.annotation) or (parameter.annotation, None)
    if not (inspect.isclass(kind) and issubclass(kind, Options)):
        return None
    names = only.names if only else inspect.signature(kind).parameters
    return kind, [name for name in names if name not in getattr(kind, "fixed", ())]


def _arguments(parameter: inspect.Parameter) -> Iterator[Argument]:
    if (group := _group(parameter)) is None:
        yield _argument(parameter, None)
        return
    kind, offered = group
    fields = inspect.signature(kind).parameters
    for name in offered:
        declarer: Any = next(base for base in kind.__mro__ if name in inspect.get_annotations(base))
        yield _argument(fields[name], declarer.topic)


def _argument(parameter: inspect.Parameter, topic: str | None) -> Argument:
    if parameter.annotation is parameter.empty:  # A method's `self`.
        return Argument(parameter, Option("", "", "python"), topic)
    kind, option = get_args(parameter.annotation)
    return Argument(parameter.replace(annotation=kind), option, topic)
