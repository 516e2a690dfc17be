"""`calibrant audit`."""

from typing import Annotated

import calibrant
from calibrant.cli import options as shared
from calibrant.cli.options import argument, option
from calibrant.cli.output import show
from calibrant.cli.saved import Adapter, Member, Model, Saved

_MODELS = "linear, quadratic or single-index"


def tempering(
    model: shared.ModelName,
    train: Annotated[str, option("FILE", "The model's training rows.")],
    val: Annotated[str, option("FILE", "Labelled rows that the model was neither trained nor selected on.")],
    out: shared.Out,
    test: Annotated[str | None, option("FILE", "More rows to report the sweep on.")] = None,
    weights: Annotated[str, option("head|all", "The weights that the posterior covers.")] = "head",
    draws: Annotated[int, option("N", "Weight draws for each point of the sweep.")] = 100,
    confidence: Annotated[float, option("P", "The confidence of the certificate.")] = 0.95,
    task: Annotated[str | None, option("T", "binary, multiclass, multilabel or multiple-choice.")] = None,
    labels: shared.Labels = None,
    text_column: shared.TextColumn = None,
    text_pair_column: shared.TextPairColumn = None,
    label_column: shared.LabelColumn = None,
    group_column: shared.GroupColumn = None,
    max_length: shared.MaxLength = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    seed: shared.Seed = 0,
    encoding: shared.Encoding = None,
    revision: shared.Revision = None,
    dtype: shared.DType = None,
    device: shared.Device = None,
) -> None:
    """Sweep a posterior's temperature, and certify its error.

    The posterior is a Laplace fit, and the certificate is a PAC-Bayes bound.
    """
    show(calibrant.audit_tempering(**locals()), out)


def errors(
    predictor: Saved,
    data: Annotated[str, argument("FILE", "Rows in which some labels are blank.")],
    out: shared.Out,
    features: Annotated[
        str | None, option("A,B", "The metadata columns to examine. The default is the other columns.")
    ] = None,
    propensity_column: Annotated[
        str | None, option("C", "Each row's chance of a label, if it is known.")
    ] = None,
    propensity_model: Annotated[str, option("M", f"Who gets a label: {_MODELS}.")] = "linear",
    outcome_model: Annotated[str, option("M", f"Which rows fail: {_MODELS}.")] = "linear",
    min_propensity: Annotated[float | None, option("P", "A floor on the fitted chances of a label.")] = None,
    loss: Annotated[
        str, option("squared|logistic", "Effects on the error rate, or on its odds.")
    ] = "squared",
    false_discovery_rate: Annotated[float, option("Q", "The share of findings that may be flukes.")] = 0.05,
    model: Model = None,
    adapter: Adapter = None,
    member: Member = None,
    text_column: shared.TextColumn = None,
    text_pair_column: shared.TextPairColumn = None,
    label_column: shared.LabelColumn = None,
    group_column: shared.GroupColumn = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    seed: shared.Seed = 0,
    score_columns: shared.ScoreColumns = None,
    encoding: shared.Encoding = None,
    dtype: shared.DType = None,
    device: shared.Device = None,
) -> None:
    """Estimate accuracy when only some rows have labels.

    It corrects for which rows were checked, and finds the words and metadata that predict failure.
    """
    show(calibrant.audit_errors(**locals()), out)
