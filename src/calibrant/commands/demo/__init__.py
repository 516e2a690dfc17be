"""`demo`: `compare` on a sample that ships with the package."""

import shlex
from importlib import resources
from typing import TYPE_CHECKING, Annotated

from calibrant.core.options import Loading, Option, Out, PathLike, Splits
from calibrant.core.signature import public

if TYPE_CHECKING:
    from calibrant.engine.results import Comparison

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_SAMPLE = resources.files("calibrant") / "data" / "sample"
VAL, SHIFT = str(_SAMPLE / "reviews.csv"), {"workplace": str(_SAMPLE / "workplace.csv")}
_UNUSED = [name for name in Loading.names() if name != "device"]


@public(without=_UNUSED)
def demo(*, out: Out = None, loading: Loading) -> "Comparison":
    """Compare the methods on DistilBERT SST-2, with model-written and model-labelled sentences."""
    from calibrant.engine.choices import choose_methods
    from calibrant.engine.compare import run_compare
    from calibrant.engine.request import Request
    from calibrant.engine.results import Comparison
    from calibrant.engine.running import run_and_save
    from calibrant.scoring import page

    request = Request(model=MODEL, splits=Splits(val=VAL, shift=SHIFT), loading=loading)
    choices = choose_methods(None, None, None, has_members=False)
    return run_and_save(
        "compare",
        out,
        lambda progress: Comparison(page, *run_compare(request, choices, progress)),
        predictor=True,
    )


@public(
    without=_UNUSED,
    closing="The sample is model-written and model-labelled: an illustration, not a benchmark.",
)
def command(
    *, out: Annotated[PathLike, Option("DIR", "Folder for the report.")] = "calibrant-demo", loading: Loading
) -> "Comparison":
    """Run `compare` on DistilBERT SST-2 and a built-in sample.

    Example:
        calibrant demo
    """
    shifts = [word for name, file in SHIFT.items() for word in ("--shift", f"{name}={file}")]
    words = ["calibrant", "compare", MODEL, "--val", VAL, *shifts, "--out", str(out)]
    print(shlex.join(words + (["--device", loading.device] if loading.device else [])), flush=True)
    return demo(out=out, device=loading.device)
