"""A picture as a viewer shows it: upright, in RGB, and on white where it is transparent."""

import base64
import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from calibrant.core.errors import InputError, missing_extra

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more formats, and hands some of those to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_THUMBNAIL = 128


def require_pillow() -> None:
    try:
        import PIL  # noqa: F401
    except ImportError as error:
        raise missing_extra("Reading pictures", "images") from error


@dataclass(frozen=True)
class Picture:
    """`content` is a file, a file's bytes or an image of Pillow's. `place` names it in messages."""

    content: "Path | bytes | Image"
    name: str
    place: str

    def check(self) -> None:
        """Read no more than its header."""
        with self._opened():
            pass

    def decode(self) -> "Image":
        from PIL import Image, ImageOps

        with self._opened() as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I") or image.mode == "F":
                image = Image.fromarray(self._eight_bits(np.asarray(image)))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")

    def thumbnail(self) -> str:
        """A data URI, without the file's metadata."""
        from PIL import Image

        image, file = self.decode(), io.BytesIO()
        filtering = Image.Resampling.NEAREST if max(image.size) < _THUMBNAIL else Image.Resampling.LANCZOS
        width, height = (max(1, side * _THUMBNAIL // max(image.size)) for side in image.size)
        small = image.resize((width, height), filtering)
        Image.fromarray(np.asarray(small)).save(file, "JPEG", quality=85)
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"

    def _eight_bits(self, values: np.ndarray) -> np.ndarray:
        """Pillow itself would turn all but the darkest of 16-bit greys to white."""
        most = 1 if values.dtype.kind == "f" else 2**16 - 1
        if not (values.min() >= 0 and values.max() <= most):
            raise InputError(f"{self.place} has values outside 0 to {most:,}. Save it with 8 or 16 bits.")
        return np.round(values * (255 / most)).astype(np.uint8)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        from PIL import Image, UnidentifiedImageError

        content = self.content
        try:
            if isinstance(content, Image.Image):
                yield content
                return
            if isinstance(content, Path) and not content.is_file():
                raise InputError(
                    f"{self.place} is not a file. A table's paths start from the table's own folder."
                )
            with Image.open(
                io.BytesIO(content) if isinstance(content, bytes) else content, formats=_FORMATS
            ) as image:
                yield image
        except (InputError, MemoryError):
            raise
        except UnidentifiedImageError as error:
            raise InputError(
                f"{self.place} is not a picture that can be read. Remove it, or save it as JPEG or PNG."
            ) from error
        except Exception as error:  # Each decoder has errors of its own.
            raise InputError(
                f"{self.place} cannot be read as a picture: {str(error).rstrip('.')}. Replace or remove it."
            ) from error


def content_id(image: "Image") -> str:
    """Equal for equal pixels, whatever the file's name, format and metadata."""
    return hashlib.sha256(f"{image.size}".encode() + image.tobytes()).hexdigest()[:32]
