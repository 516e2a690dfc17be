"""`compare` on a sample that ships with the package."""

from importlib import resources
from typing import TYPE_CHECKING

from calibrant.core.arguments import PathLike

if TYPE_CHECKING:
    from calibrant.engine.results import Comparison

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_SAMPLE = resources.files("calibrant") / "data" / "sample"
VAL, SHIFT = str(_SAMPLE / "reviews.csv"), {"workplace": str(_SAMPLE / "workplace.csv")}


def demo(*, out: PathLike | None = None, device: str | None = None) -> "Comparison":
    """Compare the methods on DistilBERT SST-2, with model-written and model-labelled sentences."""
    from calibrant.commands.compare import compare

    return compare(MODEL, val=VAL, shift=SHIFT, out=out, device=device)
