"""`calibrant compare` and `calibrant demo`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import calibrant
from calibrant.cli import options as shared
from calibrant.cli.options import argument, flag, named, option
from calibrant.cli.output import say, show
from calibrant.commands import demo as sample


def compare(
    val: Annotated[str, option("FILE", "Labelled rows that the model was not trained on.")],
    out: shared.Out,
    model: Annotated[
        str | None, argument("MODEL", "A Hugging Face name or folder. Leave it out with --scores.")
    ] = None,
    train: Annotated[
        str | None, option("FILE", "The model's training rows. Without them, val serves.")
    ] = None,
    test: shared.Test = None,
    holdout: shared.Holdout = None,
    unlabelled: shared.Unlabelled = None,
    shift: Annotated[
        list[str] | None, option("NAME=FILE", "Labelled rows from another domain. Repeatable.")
    ] = None,
    ood: Annotated[
        list[str] | None, option("NAME=FILE", "Inputs that should be flagged. Repeatable.")
    ] = None,
    label_map: shared.LabelMap = None,
    scores: shared.Scores = None,
    methods: Annotated[str | None, option("A,B|all", "The methods to fit. See `calibrant methods`.")] = None,
    config: Annotated[str | None, option("FILE", "JSON that maps labels to methods and settings.")] = None,
    select: Annotated[str | None, option("NAME", "Save this method, whichever is best.")] = None,
    keep_predictions: Annotated[bool, flag("--keep-predictions", "Never change a predicted label.")] = False,
    adapter: shared.Adapter = None,
    member: shared.Member = None,
    min_accuracy: shared.MinAccuracy = None,
    set_coverage: Annotated[
        float | None, option("C", "Give label sets or intervals with this coverage, such as 0.9.")
    ] = None,
    confidence: shared.Confidence = 0.9,
    false_alarm: Annotated[
        float, option("F", "The share of ordinary rows that may be flagged `ood`.")
    ] = 0.05,
    thresholds: Annotated[
        str, option("auto|f1|frequency|none", "How a multi-label task's thresholds are set.")
    ] = "auto",
    detector: Annotated[str, option("NAME|none", "The OOD detector to save.")] = "default",
    task: shared.AnyTask = None,
    labels: shared.Labels = None,
    text_column: shared.TextColumn = None,
    text_pair_column: shared.TextPairColumn = None,
    label_column: shared.LabelColumn = None,
    group_column: shared.GroupColumn = None,
    max_length: shared.MaxLength = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    seed: shared.Seed = 0,
    score_columns: shared.ScoreColumns = None,
    encoding: shared.Encoding = None,
    revision: shared.Revision = None,
    dtype: shared.DType = None,
    device: shared.Device = None,
) -> None:
    """Compare uncertainty methods on a model, pick one, and save it."""
    arguments: dict[str, Any] = locals() | {"shift": named(shift, "--shift"), "ood": named(ood, "--ood")}
    show(calibrant.compare(**arguments).results, out)


def demo(out: shared.Out = Path("calibrant-demo"), device: shared.Device = None) -> None:
    """Run `compare` on DistilBERT SST-2 and a built-in sample."""
    shifts = [word for name, file in sample.SHIFT.items() for word in ("--shift", f"{name}={file}")]
    words = ["calibrant", "compare", sample.MODEL, "--val", sample.VAL, *shifts, "--out", str(out)]
    print(shlex.join(words + (["--device", device] if device else [])), flush=True)
    say("The sample is model-written and model-labelled: an illustration, not a benchmark.", "dim")
    show(calibrant.demo(out=out, device=device).results, out)
