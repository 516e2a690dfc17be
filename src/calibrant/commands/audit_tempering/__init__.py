"""`audit tempering`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from calibrant.core.options import Chance, Loading, Option, Out, Reading, Splits
from calibrant.core.signature import Only, public
from calibrant.decisions.targets import Targets

if TYPE_CHECKING:
    from calibrant.engine.results import Result


@public(without=("label_map", "score_columns"))
def audit_tempering(
    model: Annotated[Any, Option("MODEL", "A Hugging Face name or folder.")],
    *,
    train: Annotated[Any, Option("FILE", "The model's training rows.")],
    val: Annotated[Any, Option("FILE", "Labelled rows that the model was neither trained nor selected on.")],
    test: Annotated[Any, Option("FILE", "More rows to report the sweep on.")] = None,
    out: Out = None,
    weights: Annotated[str, Option("head|all", "The weights that the posterior covers.")] = "head",
    draws: Annotated[int, Option("N", "Weight draws for each point of the sweep.")] = 100,
    confidence: Annotated[float, Option("P", "The confidence of the certificate.")] = 0.95,
    reading: Reading,
    loading: Annotated[
        Loading, Only("revision", "max_length", "tokenizer", "trust_remote_code", "dtype", "device")
    ],
    chance: Chance,
) -> "Result":
    """Sweep a posterior's temperature, and certify its error.

    The posterior is a Laplace fit, over the head or over every linear and convolution layer of a small network.
    The certificate is a PAC-Bayes bound on its Gibbs error.

    Example:
        calibrant audit tempering my-model --train train.csv --val val.csv --out audit
    """
    from calibrant.commands.audit_tempering.run import run_tempering
    from calibrant.engine.request import Request
    from calibrant.engine.running import run_and_save

    splits, targets = Splits(train=train, val=val, test=test), Targets(confidence=confidence)
    request = Request(
        model=model, splits=splits, reading=reading, loading=loading, targets=targets, seed=chance.seed
    )
    return run_and_save("audit tempering", out, partial(run_tempering, request, weights, draws))
