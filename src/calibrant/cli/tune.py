"""`calibrant tune`."""

from pathlib import Path
from typing import Annotated

import calibrant
from calibrant.cli import options as shared
from calibrant.cli.options import argument, option
from calibrant.cli.output import say, show


def tune(
    target: Annotated[str, option("METHOD|finetune|pretrain", "Whose settings to search.")],
    out: Annotated[Path, option("DIR", "Folder for the trials and the report. A search there is resumed.")],
    model: Annotated[
        str | None, argument("MODEL", "A Hugging Face name or folder. For pretrain, a preset: tiny.")
    ] = None,
    train: Annotated[str | None, option("FILE", "Training rows. For pretrain, the corpus.")] = None,
    val: Annotated[str | None, option("FILE", "Labelled rows that score each trial.")] = None,
    trials: Annotated[int, option("N", "Trials in all, with those of earlier runs.")] = 30,
    space: Annotated[str | None, option("FILE", "JSON with the settings to search or to hold fixed.")] = None,
    max_cost: Annotated[
        float | None, option("C", "Skip settings predicted to cost more: seconds, or FLOPs for pretrain.")
    ] = None,
    scores: shared.Scores = None,
    adapter: shared.Adapter = None,
    unlabelled: shared.Unlabelled = None,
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
    """Find the best settings at each cost.

    They are those of a method, of fine-tuning or of pre-training.
    """
    result = calibrant.tune(**locals())
    show(result, out)
    say(
        f"For compare --config: {out / 'config.json'}"
        if "config" in result.results
        else f"Model: {out / 'model'}"
    )
