"""`calibrant audit`."""

from typing import Annotated

import typer

import calibrant
from calibrant.cli import options as shared
from calibrant.cli.options import option
from calibrant.cli.output import show

audit = typer.Typer(help="Examine a trained model.", no_args_is_help=True, rich_markup_mode=None)


@audit.command()
def tempering(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or folder.")],
    train: Annotated[str, option("FILE", "The model's training rows.")],
    val: Annotated[str, option("FILE", "Labelled rows that the model was neither trained nor selected on.")],
    out: shared.Out,
    test: Annotated[str | None, option("FILE", "More rows to report the sweep on.")] = None,
    weights: Annotated[str, option("head|all", "The weights that the posterior covers.")] = "head",
    draws: Annotated[int, option("N", "Weight draws for each point of the sweep.")] = 100,
    confidence: Annotated[float, option("P", "The confidence of the certificate.")] = 0.95,
    task: shared.Task = None,
    labels: shared.Labels = None,
    text_column: shared.TextColumn = None,
    text_pair_column: shared.TextPairColumn = None,
    label_column: shared.LabelColumn = None,
    group_column: shared.GroupColumn = None,
    max_length: shared.MaxLength = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    seed: shared.Seed = 0,
    device: shared.Device = None,
) -> None:
    """Sweep a Laplace posterior's temperature, and certify its error with PAC-Bayes bounds."""
    show(calibrant.audit_tempering(**locals()).results, out)
