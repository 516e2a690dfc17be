"""`calibrant pretrain`, `finetune`, `hellaswag` and `study emotions`."""

from pathlib import Path
from typing import Annotated

from calibrant.cli.options import flag, option

ModelOut = Annotated[Path, option("DIR", "Folder for the model and its report. A run there is resumed.")]
MicroBatch = Annotated[
    int | None, option("N", "The part of a batch that runs at once. Lower it to save memory.")
]
Head = Annotated[str, option("standard|pooled", "The architecture's own head, or one on the mean state.")]
FreezeEmbeddings = Annotated[bool, flag("--freeze-embeddings", "Leave the embedding tables alone.")]
BatchSize = Annotated[int, option("N", "Rows in a step, over all processes.")]
Precision = Annotated[str, option("auto|float32|bf16", "auto is bf16 on a GPU that has it.")]
