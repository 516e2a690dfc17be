"""The base of everything that a saved predictor holds."""

from typing import Any, ClassVar

UNSAVED = {"saved": False}
"""The metadata of a field that lives only in memory. It needs a default."""
RECORD_TYPES: dict[str, type["Record"]] = {}


class Record:
    """A frozen dataclass of tensors, plain values, other records, and tuples or str-keyed dicts of those.

    `class Foo(Record, tag="foo")` makes it storable. The tag and the field names are part of the saved
    format: never rename one, and give a new field a default.
    """

    tag: ClassVar[str]

    def __init_subclass__(cls, tag: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if tag is None:
            return
        if RECORD_TYPES.setdefault(tag, cls) is not cls:
            raise TypeError(f"{cls.__name__} and {RECORD_TYPES[tag].__name__} share the tag {tag!r}.")
        cls.tag = tag
