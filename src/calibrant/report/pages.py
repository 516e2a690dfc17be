"""Each command's page, terminal summary and table."""

from types import ModuleType

import pandas as pd
from rich.console import RenderableType

from calibrant.report import terminal
from calibrant.report.figures import figure_style
from calibrant.report.formats import Results
from calibrant.report.page import TEMPLATES
from calibrant.report.ranking import Ranking


def render(page: ModuleType, results: Results) -> dict[str, bytes]:
    """The content of report.html and of each figures/NAME.svg, by relative path."""
    with figure_style():
        return page.page(results).files(results)


def summary(page: ModuleType, results: Results) -> RenderableType:
    return page.summary(results) if hasattr(page, "summary") else terminal.summary(_ranking(page, results))


def table(page: ModuleType, results: Results) -> pd.DataFrame:
    return page.table(results) if hasattr(page, "table") else _ranking(page, results).table()


def notebook_html(page: ModuleType, results: Results) -> str:
    """The verdict and any ranking, as a fragment that leaves the notebook's own style alone."""
    return TEMPLATES.get_template("notebook.html").render(ranking=_ranking(page, results))


def _ranking(page: ModuleType, results: Results) -> Ranking:
    return getattr(page, "RANKING", Ranking)(results)
