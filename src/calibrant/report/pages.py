"""Each command's page, terminal summary and table."""

from importlib import import_module
from types import ModuleType

import pandas as pd
from rich.console import RenderableType

from calibrant.report import terminal
from calibrant.report.figures import figure_style
from calibrant.report.formats import Results
from calibrant.report.page import TEMPLATES
from calibrant.report.ranking import Ranking

_VIEWS = {
    "answer": "calibrant.commands.answer.page",
    "audit bias": "calibrant.commands.audit_bias.page",
    "audit errors": "calibrant.commands.audit_errors.page",
    "audit tempering": "calibrant.commands.audit_tempering.page",
    "compare": "calibrant.scoring.page",
    "distill": "calibrant.commands.distill.page",
    "evaluate": "calibrant.scoring.page",
    "finetune": "calibrant.report.training",
    "fuse": "calibrant.commands.fuse.page",
    "hellaswag": "calibrant.report.training",
    "pretrain": "calibrant.report.training",
    "study emotions": "calibrant.commands.study_emotions.page",
    "tune": "calibrant.commands.tune.page",
}


def render(results: Results) -> dict[str, bytes]:
    """The content of report.html and of each figures/NAME.svg, by relative path."""
    with figure_style():
        return import_module(_VIEWS[results["command"]]).page(results).files(results)


def summary(results: Results) -> RenderableType:
    page = import_module(_VIEWS[results["command"]])
    return page.summary(results) if hasattr(page, "summary") else terminal.summary(_ranking(page, results))


def table(results: Results) -> pd.DataFrame:
    page = import_module(_VIEWS[results["command"]])
    return page.table(results) if hasattr(page, "table") else _ranking(page, results).table()


def notebook_html(results: Results) -> str:
    """The verdict and any ranking, as a fragment that leaves the notebook's own style alone."""
    page = import_module(_VIEWS[results["command"]])
    return TEMPLATES.get_template("notebook.html").render(ranking=_ranking(page, results))


def _ranking(page: ModuleType, results: Results) -> Ranking:
    return getattr(page, "RANKING", Ranking)(results)
