"""The commands that take a saved predictor: `predict`, `evaluate` and `export`."""

from pathlib import Path
from typing import Annotated

import typer

import calibrant
from calibrant.cli import options as shared
from calibrant.cli.options import argument, option
from calibrant.cli.output import say, show

Saved = Annotated[str, argument("DIR", "A predictor, or the --out folder that holds it.")]
Data = Annotated[str, argument("FILE", "A file of rows, or a glob of files.")]
Model = Annotated[str | None, typer.Option("--model", metavar="MODEL", help="The model, if it has moved.")]
Adapter = Annotated[str | None, option("DIR", "The model's adapter, if it has moved.")]
Member = Annotated[list[str] | None, option("DIR", "Each ensemble member in turn, if they have moved.")]


def predict(
    predictor: Saved,
    data: Data,
    out: Annotated[Path, option("FILE", "A .csv, .tsv, .json, .jsonl, .parquet or .xlsx file to write.")],
    model: Model = None,
    adapter: Adapter = None,
    member: Member = None,
    text_column: shared.TextColumn = None,
    text_pair_column: shared.TextPairColumn = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    score_columns: shared.ScoreColumns = None,
    encoding: shared.Encoding = None,
    dtype: shared.DType = None,
    device: shared.Device = None,
) -> None:
    """Add predictions to the rows of a file of any length."""
    calibrant.predict(**locals())
    say(f"Predictions: {out}")


def evaluate(
    predictor: Saved,
    data: Data,
    out: Annotated[Path, option("DIR", "Folder for the report and the results.")],
    model: Model = None,
    adapter: Adapter = None,
    member: Member = None,
    label_map: shared.LabelMap = None,
    text_column: shared.TextColumn = None,
    text_pair_column: shared.TextPairColumn = None,
    label_column: shared.LabelColumn = None,
    group_column: shared.GroupColumn = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    seed: shared.Seed = 0,
    score_columns: shared.ScoreColumns = None,
    encoding: shared.Encoding = None,
    dtype: shared.DType = None,
    device: shared.Device = None,
) -> None:
    """Score a saved predictor on new rows, and test them for drift."""
    show(calibrant.evaluate(**locals()).results, out)


def export(
    predictor: Saved,
    onnx: Annotated[Path, option("FILE", "The .onnx file to write.")],
    model: Model = None,
    adapter: Adapter = None,
    trust_remote_code: shared.TrustRemoteCode = False,
) -> None:
    """Write a predictor as one ONNX graph.

    The graph holds the model, its calibration and its decision rules.
    """
    calibrant.export(**locals())
    say(f"Graph: {onnx}")
