"""Settle whether a first row of short, unfamiliar words is a header, by what the caller expects to find."""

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
    for name in table.names:
        if share(table.sample(name), lambda cell: fold(as_text(cell)) in labels) > 0.5:
            return fold(name) not in labels
    # Good and Turing's chance that a row has a value which no other has.
    novelty = min((list(counts.values()).count(1) + 1) / (len(table) + 1) for counts in columns.values())
    return expected.labelled or novelty < 0.05
