"""`audit errors`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from calibrant.core.options import Chance, Names, Option, Out, Reading, Reopening, Saved, as_names
from calibrant.core.settings import check_choice, check_number
from calibrant.core.signature import public

if TYPE_CHECKING:
    from calibrant.engine.results import Result

_MODELS = "linear, quadratic or single-index"


@dataclass(frozen=True, kw_only=True)
class Settings(Chance):
    topic = "The estimate"

    propensity_model: Annotated[Any, Option("M", f"Who gets a label: {_MODELS}.")] = "linear"
    outcome_model: Annotated[Any, Option("M", f"Which rows fail: {_MODELS}.")] = "linear"
    min_propensity: Annotated[float | None, Option("P", "A floor on the fitted chances of a label.")] = None
    loss: Annotated[str, Option("squared|logistic", "Effects on the error rate, or on its odds.")] = "squared"
    false_discovery_rate: Annotated[float, Option("Q", "The share of findings that may be flukes.")] = 0.05

    def __post_init__(self) -> None:
        from calibrant.commands.audit_errors.estimation.lasso import LOSSES
        from calibrant.commands.audit_errors.estimation.nuisance import check_model

        super().__post_init__()
        check_choice("loss", self.loss, LOSSES)
        check_model("propensity_model", self.propensity_model)
        check_model("outcome_model", self.outcome_model)
        check_number("min_propensity", self.min_propensity, below=1, optional=True)
        check_number("false_discovery_rate", self.false_discovery_rate, below=1)


@public(without=("task", "labels", "label_map"))
def audit_errors(
    predictor: Saved,
    data: Annotated[Any, Option("FILE", "Rows in which some labels are blank.")],
    *,
    out: Out = None,
    features: Annotated[
        Names | None, Option("A,B", "The metadata columns to examine. The default is the other columns.")
    ] = None,
    propensity_column: Annotated[
        str | None, Option("C", "Each row's chance of a label, if it is known.")
    ] = None,
    settings: Settings,
    reading: Reading,
    reopening: Reopening,
) -> "Result":
    """Estimate accuracy when only some rows have labels.

    It corrects for which rows were checked, and finds the words and metadata that predict failure.

    In Python, `propensity_model` and `outcome_model` may be scikit-learn estimators.

    Example:
        calibrant audit errors run production.csv --out audit
    """
    from calibrant.commands.audit_errors import page
    from calibrant.commands.audit_errors.run import COMMAND, run_errors
    from calibrant.core.encoded import Progress
    from calibrant.engine.results import Result
    from calibrant.engine.running import run_and_save
    from calibrant.serving.predictor import open_predictor

    def audit(progress: Progress) -> Result:
        opened, names = open_predictor(predictor, reopening), as_names(features)
        return Result(
            page, run_errors(opened, data, reading.columns, names, propensity_column, settings, progress)
        )

    return run_and_save(COMMAND, out, audit)
