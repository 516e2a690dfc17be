"""`calibrant distill`."""

from typing import Annotated, Any

from typer.core import TyperCommand

import calibrant
from calibrant.cli import options as shared
from calibrant.cli.options import argument, option
from calibrant.cli.output import show
from calibrant.cli.training import BatchSize, FreezeEmbeddings, Head, MicroBatch, ModelOut, Precision


class ManyTeachers(TyperCommand):
    """Once the student is named, `--teacher A B` means `--teacher A --teacher B`, so that a shell glob works."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            if words[-2:-1] == ["--teacher"] and not word.startswith("-") and not args[0].startswith("-"):
                words.append("--teacher")
            words.append(word)
        return super().parse_args(ctx, words)


def distill(
    student: Annotated[str, argument("STUDENT", "A Hugging Face name or folder. It gets a new head.")],
    teacher: Annotated[list[str], option("DIR...", "Models, `finetune` ensembles or saved predictors.")],
    unlabelled: Annotated[str, option("FILE", "Texts for the teachers to score, and the student to learn.")],
    val: Annotated[str, option("FILE", "Labelled rows that calibrate the teachers and the student.")],
    out: ModelOut,
    train: Annotated[str | None, option("FILE", "Labelled rows, for a second stage of training.")] = None,
    test: shared.Test = None,
    rule: Annotated[str, option("govern|mean|median", "How the teachers' scores are combined.")] = "govern",
    draws: Annotated[int | None, option("N", "Take so many teachers from each saved posterior.")] = None,
    blocks: Annotated[int | None, option("N", "Keep only so many of the student's blocks.")] = None,
    head: Head = "standard",
    epochs: Annotated[int, option("N", "Passes over the unlabelled rows.")] = 5,
    labelled_epochs: Annotated[int, option("N", "Passes over the rows of --train.")] = 1,
    freeze_embeddings: FreezeEmbeddings = False,
    learning_rate: Annotated[float, option("R", "The peak learning rate.")] = 3e-4,
    batch_size: BatchSize = 32,
    micro_batch: MicroBatch = None,
    task: Annotated[str | None, option("T", "binary, multiclass or multilabel.")] = None,
    labels: Annotated[
        str | None, option("FILE", "Label names, in the order of the first teacher's outputs.")
    ] = None,
    text_column: shared.TextColumn = None,
    text_pair_column: shared.TextPairColumn = None,
    label_column: shared.LabelColumn = None,
    group_column: shared.GroupColumn = None,
    max_length: shared.MaxLength = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    seed: shared.Seed = 0,
    encoding: shared.Encoding = None,
    device: shared.Device = None,
    precision: Precision = "auto",
) -> None:
    """Turn several teachers into one small, calibrated student."""
    show(calibrant.distill(**locals()), out)
