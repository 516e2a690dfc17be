"""The page of each command."""

from collections.abc import Callable

from calibrant.report import answer, comparison
from calibrant.report.figures import figure_style
from calibrant.report.formats import Results
from calibrant.report.page import TEMPLATES, Page
from calibrant.report.ranking import Ranking

PAGES: dict[str, Callable[[Results], Page]] = {
    "answer": answer.page,
    "compare": comparison.page,
    "evaluate": comparison.page,
}


def render(results: Results) -> dict[str, bytes]:
    """The content of report.html and of each figures/NAME.svg, by relative path."""
    with figure_style():
        return PAGES[results["command"]](results).files(results)


def notebook_html(results: Results) -> str:
    """The verdict and the ranking, as a fragment that leaves the notebook's own style alone."""
    return TEMPLATES.get_template("notebook.html").render(results=results, ranking=Ranking(results))
