"""The audits."""

from collections.abc import Sequence
from typing import Any

from calibrant.commands.audit_tempering import page
from calibrant.commands.audit_tempering.run import run_tempering
from calibrant.core.arguments import PathLike, decoding
from calibrant.engine.progress import progress_bar
from calibrant.engine.request import request_of
from calibrant.engine.results import Result, check_output


@decoding
def audit_tempering(
    model: Any,
    *,
    train: Any,
    val: Any,
    test: Any = None,
    weights: str = "head",
    draws: int = 100,
    confidence: float = 0.95,
    task: str | None = None,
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
) -> Result:
    """Sweep the temperature and prior of a Laplace posterior, and bound its Gibbs error on `val`.

    `weights` is "head", or "all" for every linear and convolution layer of a small network. The certificate
    holds only if the model was neither trained nor selected on the val rows.
    """
    request = request_of(locals())
    check_output(out, "audit tempering")
    with progress_bar() as progress:
        result = Result(page, run_tempering(request, weights, draws, progress))
    if out is not None:
        result.save(out)
    return result
