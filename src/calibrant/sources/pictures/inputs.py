"""Pictures as a model's rows. Only a batch of them is ever in memory."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
import torch

from calibrant.core.errors import InputError
from calibrant.models.running.batching import Batch
from calibrant.models.streamed import StreamedInputs
from calibrant.sources.pictures.decoding import Picture, content_id
from calibrant.sources.pictures.processor import Processor

Item = TypeVar("Item")
Result = TypeVar("Result")
_VALUES_PER_TOKEN = 512
_MOST_THREADS = 8


@dataclass(frozen=True)
class PictureInputs(StreamedInputs):
    pictures: list[Picture]
    contents: list[str]
    processor: Processor

    @classmethod
    def of(cls, pictures: list[Picture], processor: Processor) -> Self:
        """Decode each once, since a file that was cut short looks sound until then."""
        return cls(pictures, _each(lambda picture: content_id(picture.decode()), pictures), processor)

    def __len__(self) -> int:
        return len(self.pictures)

    def take(self, rows: Sequence[int]) -> Self:
        return replace(
            self, pictures=[self.pictures[row] for row in rows], contents=[self.contents[row] for row in rows]
        )

    def ids(self) -> list[str]:
        return self.contents

    def digest(self) -> str:
        parts = [self.contents, self.processor.settings, self.processor.grey]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def plan(self, budget: int) -> Iterator[list[int]]:
        values = self.processor.size
        size = 1 if values is None else max(1, budget // max(1, values // _VALUES_PER_TOKEN))
        return (list(range(len(self))[start : start + size]) for start in range(0, len(self), size))

    def batch(self, rows: Sequence[int]) -> Batch:
        return Batch({"pixel_values": torch.stack(_each(self._pixels, rows))})

    def shown(self, row: int) -> dict[str, str]:
        """What a report shows of a row."""
        return {"text": self.pictures[row].name, "picture": self.pictures[row].thumbnail()}

    def _pixels(self, row: int) -> torch.Tensor:
        image = self.pictures[row].decode()
        if content_id(image) != self.contents[row]:
            raise InputError(f"{self.pictures[row].place} has changed since it was read. Run again.")
        return self.processor(image)


def made_up(processor: Processor) -> PictureInputs:
    """A few pictures of noise, to inspect a model with."""
    from PIL import Image

    noise = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), dtype=np.uint8)
    return PictureInputs.of([Picture(Image.fromarray(one), "", "A sample") for one in noise], processor)


def _each(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Pillow decodes and resizes outside Python's lock."""
    if (threads := min(torch.get_num_threads(), _MOST_THREADS, len(items))) < 2:
        return list(map(work, items))
    pool = ThreadPoolExecutor(threads, "calibrant")
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
