"""`fuse`."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from calibrant.core.errors import InputError
from calibrant.core.options import Chance, Loading, Names, Option, Options, Out, Reading
from calibrant.core.settings import check_number
from calibrant.core.signature import public

if TYPE_CHECKING:
    from calibrant.engine.results import Comparison


@dataclass(frozen=True, kw_only=True)
class Fusing(Options):
    topic = "Gold and cheap labels"

    gold: Annotated[Any, Option("FILE", "Rows with labels that you trust.")]
    cheap: Annotated[Any, Option("FILE", "Rows with labels from a crowd, rules or an LLM.")]
    test: Annotated[
        Any, Option("FILE", "Gold rows for reporting. The default is cross-validation on gold.")
    ] = None
    select: Annotated[str, Option("NAME", "The predictor to save: multi-fidelity, gold-only or pooled.")] = (
        "multi-fidelity"
    )
    gold_cost: Annotated[float, Option("X", "The price of a gold label, in any unit.")] = 10.0
    cheap_cost: Annotated[float, Option("X", "The price of a cheap label.")] = 1.0
    budget: Annotated[
        float | None, Option("X", "What you could spend on more labels. The default is the cost so far.")
    ] = None
    features: Annotated[
        Names | None,
        Option("A,B", "With no model, the columns to learn from. The default is the numeric ones."),
    ] = None

    def __post_init__(self) -> None:
        check_number("gold_cost", self.gold_cost)
        check_number("cheap_cost", self.cheap_cost)
        check_number("budget", self.budget, optional=True)
        if self.budget is not None and self.budget < min(self.gold_cost, self.cheap_cost):
            raise InputError(
                f"A budget of {self.budget:g} buys no label. Give it in the units of the two costs."
            )
        if self.gold is None or self.cheap is None:
            raise InputError("fuse needs both gold and cheap rows. Give each as a file or a table.")


@public(without=("task", "label_map", "score_columns", "scores", "adapter", "member", "layers"))
def fuse(
    model: Annotated[
        Any,
        Option(
            "MODEL", "A classifier or encoder, which supplies features. Leave it out for tables of numbers."
        ),
    ] = None,
    *,
    fusing: Fusing,
    reading: Reading,
    loading: Loading,
    chance: Chance,
    out: Out = None,
) -> "Comparison":
    """Learn from many cheap labels and a few gold ones.

    It saves one calibrated classifier, and says how far to trust the cheap source and what to label next.

    Example:
        calibrant fuse sentence-transformers/all-MiniLM-L6-v2 --gold gold.csv --cheap crowd.csv --out run
    """
    from calibrant.commands.fuse.run import run_fuse
    from calibrant.engine.running import run_and_save

    work = partial(run_fuse, model, fusing, reading, loading, chance.seed)
    return run_and_save("fuse", out, work, predictor=True)
