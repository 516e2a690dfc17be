"""The predictor that users hold."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from calibrant.core.arguments import PathLike, as_names, decoding
from calibrant.data import Columns
from calibrant.serving.service import Service


class Predictor:
    """A model with a fitted method and its decision rules. `compare`, `fit` and `load` make these."""

    def __init__(self, service: Service) -> None:
        self._service = service

    @property
    def method(self) -> str:
        return self._service.method

    @property
    def task(self) -> str:
        return self._service.task

    @property
    def labels(self) -> list[str]:
        return list(self._service.labels)

    @decoding
    def predict(
        self,
        data: Any,
        *,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        score_columns: str | Sequence[str] | None = None,
        encoding: str | None = None,
    ) -> pd.DataFrame:
        """The rows of `data`, in order and with their own columns, and the predictions beside them."""
        frames = self._service.frames(
            data, Columns(text=text_column, text_pair=text_pair_column, scores=as_names(score_columns))
        )
        frame = pd.concat(frames, ignore_index=True)
        return frame.set_axis(data.index) if isinstance(data, pd.DataFrame | pd.Series) else frame

    def save(self, path: PathLike, *, include_model: bool = False) -> None:
        """Write a folder for `load`. With `include_model`, it needs nothing else."""
        self._service.save(path, include_model)

    def __repr__(self) -> str:
        return f"<calibrant.Predictor: {self.method}, {self.task}>"
