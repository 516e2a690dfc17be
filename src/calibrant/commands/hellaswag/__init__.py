"""`hellaswag`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from calibrant.core.options import Chance, Loading, Option, PathLike, Reading
from calibrant.core.signature import Only, public

if TYPE_CHECKING:
    from calibrant.engine.results import Result


@public()
def hellaswag(
    model: Annotated[PathLike, Option("MODEL", "A causal language model's name or folder.")],
    data: Annotated[PathLike, Option("FILE", "The official JSON Lines, or the six-line export.")],
    *,
    items: Annotated[int | None, Option("N", "Score only so many random items.")] = None,
    out: Annotated[PathLike | None, Option("DIR", "Folder for the report and the results.")] = None,
    reading: Annotated[Reading, Only("encoding")],
    loading: Annotated[Loading, Only("revision", "trust_remote_code", "device")],
    chance: Chance,
) -> "Result":
    """Score a causal language model on HellaSwag.

    Example:
        calibrant hellaswag openai-community/gpt2 hellaswag_val.jsonl --items 1000
    """
    from calibrant.commands.hellaswag.run import run_hellaswag
    from calibrant.engine.running import run_and_save
    from calibrant.training.machine import find_machine

    machine = find_machine(loading.device, "float32")
    work = partial(run_hellaswag, model, data, items, chance.seed, loading, machine)
    return run_and_save("hellaswag", out, work, machine.processes)
