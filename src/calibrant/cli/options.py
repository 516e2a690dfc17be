"""Options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer

from calibrant.core.errors import InputError


def option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text)


ModelName = Annotated[str, argument("MODEL", "A Hugging Face name or folder.")]
Out = Annotated[Path, option("DIR", "Folder for the report, the results and any predictor.")]
Seed = Annotated[int, option("N", "The seed of every random choice.")]
Device = Annotated[
    str | None, option("D", "cpu, cuda, cuda:1 or mps. The default is the best that is there.")
]
Task = Annotated[str | None, option("T", "binary, multiclass, multilabel or regression.")]
AnyTask = Annotated[str | None, option("T", "binary, multiclass, multilabel, regression or multiple-choice.")]
Scores = Annotated[str | None, option("logits|probs", "The files hold scores, and there is no model.")]
Test = Annotated[str | None, option("FILE", "Rows for reporting. The default is a third of val.")]
Holdout = Annotated[str | None, option("FILE", "Rows for guarantees. The default is half of val.")]
Unlabelled = Annotated[str | None, option("FILE", "Inputs without labels, for methods that use them.")]
MinAccuracy = Annotated[
    float | None, option("A", "Abstain so that answers are at least this accurate, such as 0.95.")
]
Confidence = Annotated[float, option("P", "The confidence of the accuracy guarantee.")]
Labels = Annotated[str | None, option("FILE|A,B", "Label names, in the order of the model's outputs.")]
MaxLength = Annotated[int | None, option("N", "Cut texts to this many tokens.")]
Encoding = Annotated[str | None, option("E", "Of the files that are not UTF-8, such as windows-1252.")]
DType = Annotated[str | None, option("T", "Precision to run in: float32 on a CPU, else the model's own.")]
Revision = Annotated[str | None, option("R", "A branch, tag or commit of a hub model.")]
ScoreColumns = Annotated[
    str | None, option("A,B", "The columns that hold the scores, if they are not found.")
]
TextColumn = Annotated[str | None, option("C", "The text column, if it is not found.")]
TextPairColumn = Annotated[str | None, option("C", "The column with the second text of a pair.")]
LabelColumn = Annotated[str | None, option("C", "The label column, if it is not found.")]
GroupColumn = Annotated[str | None, option("C", "Rows that share a value here are never split apart.")]
LabelMap = Annotated[str | None, option("FILE", "JSON that maps each coarse label to the model's labels.")]
Adapter = Annotated[str | None, option("DIR", "A LoRA or VeRA adapter to put on the model.")]
Member = Annotated[list[str] | None, option("DIR", "Another trained model of a deep ensemble. Repeatable.")]
TrustRemoteCode = Annotated[bool, flag("--trust-remote-code", "Run the code that comes with a model.")]


def named(values: list[str] | None, name: str) -> dict[str, str]:
    """Repeated NAME=FILE options."""
    files: dict[str, str] = {}
    for value in values or ():
        label, _, file = value.partition("=")
        if not (label and file):
            raise InputError(f"{name} takes NAME=FILE, as in {name} tweets=tweets.csv, not {value!r}.")
        if label in files:
            raise InputError(f"{name} names {label!r} twice. Give each set its own name, or one glob.")
        files[label] = file
    return files
