"""`calibrant pretrain`, `finetune`, `hellaswag` and `study emotions`."""

from pathlib import Path
from typing import Annotated

import typer

import calibrant
from calibrant.cli import options as shared
from calibrant.cli.options import argument, flag, option
from calibrant.cli.output import say, show

ModelOut = Annotated[Path, option("DIR", "Folder for the model and its report. A run there is resumed.")]
MicroBatch = Annotated[
    int | None, option("N", "The part of a batch that runs at once. Lower it to save memory.")
]
Head = Annotated[str, option("standard|pooled", "The architecture's own head, or one on the mean state.")]
FreezeEmbeddings = Annotated[bool, flag("--freeze-embeddings", "Leave the embedding tables alone.")]
BatchSize = Annotated[int, option("N", "Rows in a step, over all processes.")]
Precision = Annotated[str, option("auto|float32|bf16", "auto is bf16 on a GPU that has it.")]


def pretrain(
    corpus: Annotated[
        str, option("PATH", "A text, JSON Lines or Parquet file, a folder, a glob, or fineweb-edu.")
    ],
    out: ModelOut,
    preset: Annotated[str, option("tiny|small|gpt2", "The model's size and recipe.")] = "tiny",
    tokens: Annotated[int | None, option("N", "Tokens to train on. The preset gives the default.")] = None,
    width: Annotated[int | None, option("N", "The model's width: a multiple of the preset's heads.")] = None,
    layers: Annotated[int | None, option("N", "Transformer blocks. The preset gives the default.")] = None,
    tokenizer: Annotated[
        str | None, option("NAME", "A Hugging Face tokenizer, in place of the preset's.")
    ] = None,
    text_column: shared.TextColumn = None,
    learning_rate: Annotated[float | None, option("R", "The peak learning rate.")] = None,
    batch_size: Annotated[int | None, option("N", "Windows of text in a step, over all processes.")] = None,
    micro_batch: MicroBatch = None,
    eval_every: Annotated[
        int | None, option("N", "Steps between validations. The default makes ten.")
    ] = None,
    hellaswag: Annotated[str | None, option("FILE", "HellaSwag items to score at each validation.")] = None,
    hellaswag_items: Annotated[int | None, option("N", "Score only so many random items.")] = None,
    seed: shared.Seed = 0,
    encoding: shared.Encoding = None,
    device: shared.Device = None,
    precision: Precision = "auto",
) -> None:
    """Train a GPT-2 from random weights."""
    show(calibrant.pretrain(**locals()).results, out)
    say(f"Model, for finetune: {out}")


def finetune(
    model: shared.ModelName,
    train: Annotated[str, option("FILE", "Labelled rows to train on.")],
    val: Annotated[str, option("FILE", "Labelled rows that choose the checkpoint.")],
    out: ModelOut,
    epochs: Annotated[int, option("N", "Passes over the training rows.")] = 3,
    head: Head = "standard",
    lora: Annotated[bool, flag("--lora", "Train low-rank adapters and the head only.")] = False,
    lora_variant: Annotated[
        str | None,
        option("blob|swag-lora|monteclora", "With --lora, also learn a posterior over the adapters."),
    ] = None,
    lora_rank: Annotated[int, option("N", "With --lora, the rank of each adapter.")] = 8,
    lora_blocks: Annotated[int | None, option("N", "With --lora, adapt only the top N blocks.")] = None,
    freeze_embeddings: FreezeEmbeddings = False,
    members: Annotated[int, option("N", "Train a deep ensemble of so many models.")] = 1,
    bootstrap: Annotated[bool, flag("--bootstrap", "Give each member resampled rows.")] = False,
    learning_rate: Annotated[float | None, option("R", "The peak rate: 5e-5, or 5e-4 with --lora.")] = None,
    batch_size: BatchSize = 32,
    micro_batch: MicroBatch = None,
    eval_every: Annotated[
        int | None, option("N", "Steps between validations. The default is an epoch.")
    ] = None,
    patience: Annotated[int | None, option("N", "Stop after so many validations with no gain.")] = None,
    keep_last: Annotated[bool, flag("--keep-last", "Save the last weights, not the best on val.")] = False,
    task: shared.AnyTask = None,
    labels: Annotated[
        str | None, option("FILE", "Label names, in order. The default is those in train.")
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
    """Fine-tune a model, or an ensemble, for `compare`."""
    show(calibrant.finetune(**locals()).results, out)
    say(f"Model, for compare: {out}")


def hellaswag(
    model: Annotated[str, argument("MODEL", "A causal language model's name or folder.")],
    data: Annotated[str, argument("FILE", "The official JSON Lines, or the six-line export.")],
    items: Annotated[int | None, option("N", "Score only so many random items.")] = None,
    out: Annotated[Path | None, option("DIR", "Folder for the report and the results.")] = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    seed: shared.Seed = 0,
    encoding: shared.Encoding = None,
    device: shared.Device = None,
) -> None:
    """Score a causal language model on HellaSwag."""
    show(calibrant.hellaswag(**locals()).results, out)


def emotions(
    out: shared.Out,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="A model that is fine-tuned on GoEmotions.")
    ] = None,
    backbone: Annotated[
        str | None, option("MODEL", "The model to fine-tune: GPT-2, or on a CPU DistilGPT-2.")
    ] = None,
    epochs: Annotated[int | None, option("N", "Epochs of fine-tuning: 10, or on a CPU 1.")] = None,
    dropout_rows: Annotated[
        int | None, option("N", "Test rows for mc-dropout-full: all, or on a CPU 500.")
    ] = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    seed: shared.Seed = 0,
    device: shared.Device = None,
) -> None:
    """Fine-tune on GoEmotions, and compare the methods there and on EmoInt."""
    show(calibrant.study_emotions(**locals()).results, out)
