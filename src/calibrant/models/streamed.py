"""Rows that stay on disk until their batch is run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Self

from calibrant.models.running.batching import Batch


class StreamedInputs(ABC):
    """They are both `Inputs` and `Batchable`."""

    truncated = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Sequence[int]) -> Self: ...

    @abstractmethod
    def ids(self) -> list[str]: ...

    @abstractmethod
    def digest(self) -> str:
        """A hash of all that decides these rows' batches."""

    @abstractmethod
    def plan(self, budget: int) -> Iterator[list[int]]: ...

    @abstractmethod
    def batch(self, rows: Sequence[int]) -> Batch: ...
