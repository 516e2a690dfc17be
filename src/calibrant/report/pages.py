"""Each command's page, terminal summary and table."""

from importlib import import_module

import pandas as pd
from rich.console import RenderableType

from calibrant.report import ranking, terminal
from calibrant.report.figures import figure_style
from calibrant.report.formats import Results
from calibrant.report.page import TEMPLATES

# Each has a `page`. Where it has no `summary`, `table` or `notebook_html`, the ranking of methods by NLL serves.
_VIEWS = {
    "answer": "calibrant.commands.answer.page",
    "audit bias": "calibrant.commands.audit_bias.page",
    "audit errors": "calibrant.commands.audit_errors.page",
    "audit tempering": "calibrant.commands.audit_tempering.page",
    "compare": "calibrant.report.comparison",
    "distill": "calibrant.commands.distill.page",
    "evaluate": "calibrant.report.comparison",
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
    return getattr(import_module(_VIEWS[results["command"]]), "summary", terminal.summary)(results)


def table(results: Results) -> pd.DataFrame:
    return getattr(import_module(_VIEWS[results["command"]]), "table", ranking.table)(results)


def notebook_html(results: Results) -> str:
    """The verdict and any ranking, as a fragment that leaves the notebook's own style alone."""
    return getattr(import_module(_VIEWS[results["command"]]), "notebook_html", _ranking_html)(results)


def _ranking_html(results: Results) -> str:
    return TEMPLATES.get_template("notebook.html").render(results=results, ranking=ranking.Ranking(results))
