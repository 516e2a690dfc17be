"""A DataFrame from blocks of columns. Made column by column, one row takes as long as a block of the model."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

try:
    from pandas.api.internals import create_dataframe_from_blocks
except ImportError:  # pandas 2
    create_dataframe_from_blocks = None


def frame_of(blocks: Mapping[tuple[str, ...], Any]) -> pd.DataFrame:
    """Each value is a (columns, rows) array, or a list that is one column."""
    names = _index(tuple(chain(*blocks)))
    if create_dataframe_from_blocks is None or not names.is_unique:
        columns = chain(*([part] if isinstance(part, list) else part for part in blocks.values()))
        return pd.DataFrame(dict(zip(names, columns, strict=True)))
    placed, start = [], 0
    for own, part in blocks.items():
        values = _column(part) if isinstance(part, list) else part.copy()
        placed.append((values, np.arange(start, start := start + len(own))))
    return create_dataframe_from_blocks(placed, pd.RangeIndex(values.shape[-1]), names.view())


@lru_cache(16)
def _index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


def _column(cells: list[Any]) -> Any:
    values = pd.Series(cells).values
    return values[None].copy() if isinstance(values, np.ndarray) else values
