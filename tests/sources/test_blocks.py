"""A frame from blocks against one that pandas makes from the same columns."""

import numpy as np
import pandas as pd
import pytest

from calibrant.sources import blocks


@pytest.mark.parametrize("rows", [0, 1, 3])
@pytest.mark.parametrize("from_blocks", [True, False])
def test_it_is_the_frame_that_pandas_makes_and_shares_nothing(rows, from_blocks, monkeypatch):
    if not from_blocks:
        monkeypatch.setattr(blocks, "create_dataframe_from_blocks", None)
    numbers, names, sets = np.arange(2.0 * rows).reshape(2, rows), ["ant"] * rows, [["ant", "bee"]] * rows
    given = {("name",): names, ("a", "b"): numbers, ("set",): sets, ("big",): numbers[:1] > 0}
    frame = blocks.frame_of(given)
    columns = {"name": names, "a": numbers[0], "b": numbers[1], "set": sets, "big": numbers[0] > 0}
    pd.testing.assert_frame_equal(frame, pd.DataFrame(columns), check_dtype=rows > 0)
    frame.loc[:, "a"], frame.columns.name = -1.0, "mine"
    assert (numbers >= 0).all()
    assert blocks.frame_of(given).columns.name is None
