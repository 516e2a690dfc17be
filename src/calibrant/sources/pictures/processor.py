"""The model's own image processor. A predictor saves its settings, and so always prepares pictures as it did."""

import json
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from calibrant.core.errors import InputError
from calibrant.core.records import Record
from calibrant.models.loading import hub, huggingface
from calibrant.models.loading.quiet import quiet

if TYPE_CHECKING:
    from PIL.Image import Image

_FILE = "preprocessor_config.json"


@dataclass(frozen=True)
class Processor(Record, tag="image-processor"):
    """`settings` is the text of its config. With `grey`, the model takes one channel."""

    settings: str
    grey: bool = False

    def __call__(self, image: "Image") -> Tensor:
        """(channels, height, width)."""
        return self._inner(image.convert("L") if self.grey else image, return_tensors="pt")["pixel_values"][0]

    @cached_property
    def size(self) -> int | None:
        """The values that it makes of any picture, or None if that depends on the picture's shape."""
        from PIL import Image

        with huggingface.as_input_error("the model's image processor"):
            wide, tall = (self(Image.new("RGB", shape)) for shape in ((48, 32), (32, 48)))
        return wide.numel() if wide.shape == tall.shape else None

    @cached_property
    def _inner(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / _FILE).write_text(self.settings, encoding="utf-8")
            return _load(Path(folder), "the model")


def is_processor(value: Any) -> bool:
    return any(kind.__name__ == "BaseImageProcessor" for kind in type(value).__mro__)


def find_processor(given: Any, name: str, *, grey: bool) -> Processor:
    """`given` is a processor, or the folder or hub name that holds one."""
    if not is_processor(given):
        place = hub.locate(given) if given else None
        if place is None or not hub.holds(place, _FILE):
            raise InputError(
                f"{name} has no {_FILE}, which says how to prepare its pictures. Save its image processor in its "
                "folder, or from Python pass the processor as tokenizer=."
            )
        given = _load(hub.folder_of(place), name)
    return Processor(json.dumps(json.loads(given.to_json_string()), sort_keys=True), grey)


def _load(folder: Path, name: str) -> Any:
    """Always on Pillow, so that pixels do not change with whether torchvision is installed."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with quiet(), huggingface.as_input_error(f"the image processor of {name}"):
        return AutoImageProcessor.from_pretrained(str(folder), backend="pil", trust_remote_code=False)
