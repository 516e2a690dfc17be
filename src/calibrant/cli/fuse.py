"""`calibrant fuse`."""

from typing import Annotated

import calibrant
from calibrant.cli import options as shared
from calibrant.cli.options import argument, option
from calibrant.cli.output import show

_MODEL = "A classifier or encoder, which supplies features. Leave it out for tables of numbers."


def fuse(
    gold: Annotated[str, option("FILE", "Rows with labels that you trust.")],
    cheap: Annotated[str, option("FILE", "Rows with labels from a crowd, rules or an LLM.")],
    out: shared.Out,
    model: Annotated[str | None, argument("MODEL", _MODEL)] = None,
    test: Annotated[
        str | None, option("FILE", "Gold rows for reporting. The default is cross-validation on gold.")
    ] = None,
    select: Annotated[
        str, option("NAME", "The predictor to save: multi-fidelity, gold-only or pooled.")
    ] = "multi-fidelity",
    gold_cost: Annotated[float, option("X", "The price of a gold label, in any unit.")] = 10.0,
    cheap_cost: Annotated[float, option("X", "The price of a cheap label.")] = 1.0,
    budget: Annotated[
        float | None, option("X", "What you could spend on more labels. The default is the cost so far.")
    ] = None,
    features: Annotated[
        str | None,
        option("A,B", "With no model, the columns to learn from. The default is the numeric ones."),
    ] = None,
    labels: Annotated[str | None, option("FILE", "The classes. The default is those in the files.")] = None,
    text_column: shared.TextColumn = None,
    text_pair_column: shared.TextPairColumn = None,
    label_column: shared.LabelColumn = None,
    group_column: shared.GroupColumn = None,
    max_length: shared.MaxLength = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    seed: shared.Seed = 0,
    encoding: shared.Encoding = None,
    device: shared.Device = None,
) -> None:
    """Learn from many cheap labels and a few gold ones.

    It saves one calibrated classifier, and says how far to trust the cheap source and what to label next.
    """
    show(calibrant.fuse(**locals()).results, out)
