"""The encoding that the user named, for every file that a command reads."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import webencodings

from calibrant.core.errors import InputError

ENCODING: ContextVar[Any] = ContextVar("encoding", default=None)


@contextmanager
def text_encoding(name: str | None) -> Iterator[None]:
    """Read as `name` the files that are not UTF-8 and have no byte-order mark. None changes nothing."""
    token = ENCODING.set(ENCODING.get() if name is None else _named(str(name)))
    try:
        yield
    finally:
        ENCODING.reset(token)


def chosen_encoding() -> str | None:
    """For the key of anything that is cached by a file's bytes and made from its text."""
    return getattr(ENCODING.get(), "name", None)


def _named(name: str) -> Any:
    """By its name on the web, or in Python."""
    if encoding := webencodings.lookup(name):
        return encoding
    with suppress(LookupError, ValueError):
        "text".encode(name)  # Some codecs, such as base64, are not for text.
        return webencodings.Encoding(name, codecs.lookup(name))
    raise InputError(
        f"--encoding {name!r} is unknown. Give a name such as windows-1252, cp1250 or shift_jis."
    )
