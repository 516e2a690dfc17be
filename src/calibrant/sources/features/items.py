"""Which rows of tables of numbers are one item. Unlike equal texts, equal numbers can belong to different items."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from calibrant.sources.rows import Split

_STRAYS = 0.02
"""The share of rows that may break a rule."""

Names = list[list[str]]
"""One for each row of each table."""


@dataclass(frozen=True)
class NumberSplit(Split):
    """`keys` holds the cells of each column that may name the items."""

    values: np.ndarray
    keys: Mapping[str, Sequence[str]]

    def ids(self) -> list[str]:
        return item_ids([self])[0]


def item_ids(splits: Sequence[Split]) -> Names:
    """Equal for the rows of one item. The splits are gold, cheap and any test, or one alone.

    The first naming holds under which an item has one gold label. If none does, each row is an item.
    """
    tables = [split for split in splits if isinstance(split, NumberSplit)]
    if not tables:
        return [split.ids() for split in splits]
    contents, labels = [Split.ids(table) for table in tables], tables[0].rows.targets
    alone = [[f"{table.name} {row}" for row in range(len(table))] for table in tables]
    for names in _namings(tables, contents, alone):
        if labels is None or _determine([names[0]], [[label.tobytes().hex() for label in labels]]):
            return names
    return alone


def _namings(tables: Sequence[NumberSplit], contents: Names, alone: Names) -> Iterator[Names]:
    """By a column of ids that links rows, by features that chance would not repeat, and by the rows' order."""
    for column in tables[0].keys:
        keys = [
            [
                f"{key} id" if key else own
                for key, own in zip(table.keys.get(column, [""] * len(table)), rows, strict=True)
            ]
            for table, rows in zip(tables, alone, strict=True)
        ]
        linked = len(keys) == 1 or not set(keys[0]).isdisjoint(keys[1])
        if linked and _determine(keys[:2], contents[:2]):
            yield keys if _determine(keys, contents) else keys[:2] + alone[2:]
    if all(len(set(rows)) >= (1 - _STRAYS) * len(rows) for rows in contents[:2]) or _fine_grained(tables[:2]):
        yield contents
    if len(tables) > 1 and all(one == other for one, other in zip(*contents[:2], strict=False)):
        yield [[str(row) for row in range(len(rows))] for rows in contents[:2]] + alone[2:]


def _determine(names: Names, values: Names) -> bool:
    """Whether the rows of one name have one value, but for a few strays."""
    rows = pd.DataFrame({"name": np.concatenate(names), "value": np.concatenate(values)})
    conflicts = rows.groupby("name").value.transform("first") != rows.value
    return bool(conflicts.sum() <= _STRAYS * min(map(len, names)))


def _fine_grained(tables: Sequence[NumberSplit]) -> bool:
    """Whether a column tells most kinds of row apart, and the kinds fill little of the grid of all the values."""
    kinds = pd.DataFrame(np.concatenate([table.values for table in tables])).drop_duplicates()
    levels = kinds.nunique().to_numpy()
    return bool(levels.max() >= max(len(kinds) / 2, 20) and np.log(levels).sum() >= np.log(20 * len(kinds)))
