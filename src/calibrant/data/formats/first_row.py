"""Settle whether a first row of short, unfamiliar words is a header, by what the caller expects to find."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pandas as pd

from calibrant.data.cells import as_text, fold, share
from calibrant.data.table import Table


@dataclass(frozen=True)
class Expected:
    """Names of columns, labels, and whether every row must have a label."""

    names: Collection[str | None] = ()
    labels: Collection[str] = ()
    labelled: bool = True


def settled(chunks: Iterable[Table], expected: Expected) -> Iterator[Table]:
    """One file's chunks, with a header that was a row of data put back."""
    remaining = iter(chunks)
    if (first := next(remaining, None)) is None:
        return
    doubt = first.origins[0].doubt
    if doubt is None or _is_header(first, expected):
        yield from chain([first], remaining)
        return
    row = pd.DataFrame([doubt.cells], columns=first.names, dtype=object)
    frame = pd.concat([row, first.frame], ignore_index=True)
    origin = replace(first.origins[0], format=doubt.format, header=False, doubt=None)
    for chunk in chain([Table.of(origin, frame, np.append(doubt.line, first.lines))], remaining):
        names = [str(index + 1) for index in range(len(chunk.names))]
        yield Table.of(origin, chunk.frame.set_axis(names, axis=1), chunk.lines)


def _is_header(table: Table, expected: Expected) -> bool:
    """In doubt it is not, so that no row is lost. A labelled row that is taken for one is noticed later."""
    if any(name and not name.isdigit() and table.find(name) for name in expected.names):
        return True
    labels = set(map(fold, expected.labels))
    columns = {name: Counter(as_text(cell).strip() for cell in table.cells(name)) for name in table.names}
    if any(name in counts for name, counts in columns.items()):
        return False

    def is_label(cell: object) -> bool:
        parts = re.split("[|;,]", text := as_text(cell))
        return fold(text) in labels or all(fold(part.strip("[]'\" ")) in labels for part in parts)

    for name in table.names:
        if share(table.sample(name), is_label) > 0.5:
            return not is_label(name)
    return expected.labelled or (len(columns) > 1 and any(map(_is_closed, columns.values())))


def _is_closed(counts: Counter[str]) -> bool:
    """Whether a column of single words is unlikely to have one more, by Good and Turing's estimate."""
    novelty = (list(counts.values()).count(1) + 1) / (counts.total() + 1)
    return novelty < 0.05 and all(len(value.split()) == 1 for value in counts)
