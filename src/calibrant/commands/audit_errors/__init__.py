"""`audit errors`."""

from collections.abc import Sequence
from typing import Any

from calibrant.commands.audit_errors import page
from calibrant.commands.audit_errors.estimation.audit import Settings
from calibrant.commands.audit_errors.run import COMMAND, run_errors
from calibrant.core.arguments import PathLike, as_names, decoding
from calibrant.core.options import Reopening
from calibrant.data import Columns
from calibrant.engine.progress import progress_bar
from calibrant.engine.results import Result, check_output
from calibrant.serving.predictor import Predictor, open_predictor


@decoding
def audit_errors(
    predictor: PathLike | Predictor,
    data: Any,
    *,
    out: PathLike | None = None,
    features: str | Sequence[str] | None = None,
    propensity_column: str | None = None,
    propensity_model: Any = "linear",
    outcome_model: Any = "linear",
    min_propensity: float | None = None,
    loss: str = "squared",
    false_discovery_rate: float = 0.05,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    model: Any = None,
    adapter: PathLike | None = None,
    member: Any = None,
    trust_remote_code: bool = False,
    seed: int = 0,
    score_columns: str | Sequence[str] | None = None,
    encoding: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
) -> Result:
    """Estimate accuracy over all of `data`, in which some labels are blank, and find what predicts failure.

    The two models are "linear", "quadratic", "single-index" or scikit-learn estimators. `propensity_column`
    holds each row's chance of a label, if that is known. The metadata is `features`, or every other column.
    """
    settings = Settings(
        loss=loss,
        propensity_model=propensity_model,
        outcome_model=outcome_model,
        min_propensity=min_propensity,
        false_discovery_rate=false_discovery_rate,
        seed=seed,
    )
    check_output(out, COMMAND)
    opened = open_predictor(
        predictor,
        Reopening(
            model=model,
            adapter=adapter,
            member=member,
            trust_remote_code=trust_remote_code,
            dtype=dtype,
            device=device,
        ),
    )
    columns = Columns(
        text=text_column,
        text_pair=text_pair_column,
        label=label_column,
        group=group_column,
        scores=as_names(score_columns),
    )
    names = as_names(features)
    with progress_bar() as progress:
        result = Result(page, run_errors(opened, data, columns, names, propensity_column, settings, progress))
    if out is not None:
        result.save(out)
    return result
