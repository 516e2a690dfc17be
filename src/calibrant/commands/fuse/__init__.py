"""`fuse`."""

from collections.abc import Sequence
from typing import Any

from calibrant.core.arguments import PathLike, decoding
from calibrant.data import Columns
from calibrant.engine.progress import progress_bar
from calibrant.engine.results import Comparison, check_output
from calibrant.sources.features.reading import FuseRequest


@decoding
def fuse(
    model: Any = None,
    *,
    gold: Any,
    cheap: Any,
    test: Any = None,
    select: str = "multi-fidelity",
    gold_cost: float = 10.0,
    cheap_cost: float = 1.0,
    budget: float | None = None,
    features: str | Sequence[str] | None = None,
    labels: PathLike | Sequence[str] | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    max_length: int | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    seed: int = 0,
    encoding: str | None = None,
    revision: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    out: PathLike | None = None,
) -> Comparison:
    """Learn one calibrated classifier from a few `gold` labels and many `cheap` ones, and advise on buying more.

    `model` is frozen, and supplies features: a classifier, or an encoder with no head. Without one, the rows
    are tables or arrays of numbers. Without `test`, the scores come from cross-validation on the gold rows.
    With `out`, the report, results and predictor are written there. docs/fuse.md describes every argument.
    """
    from calibrant.commands.fuse.run import run_fuse

    request = FuseRequest(
        model=model,
        gold=gold,
        cheap=cheap,
        test=test,
        select=select,
        gold_cost=gold_cost,
        cheap_cost=cheap_cost,
        budget=budget,
        features=features,
        labels=labels,
        columns=Columns(text=text_column, text_pair=text_pair_column, label=label_column, group=group_column),
        max_length=max_length,
        tokenizer=tokenizer,
        trust_remote_code=trust_remote_code,
        revision=revision,
        dtype=dtype,
        device=device,
        seed=seed,
    )
    check_output(out, "fuse", predictor=True)
    with progress_bar() as progress:
        result = Comparison(*run_fuse(request, progress))
    if out is not None:
        result.save(out)
    return result
