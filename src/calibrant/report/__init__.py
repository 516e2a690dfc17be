"""Results as HTML, figures, a terminal summary and a table. Nothing here imports torch.

A command hands its `Result` a page module. Its `page(results)` builds a `Page`, whose template extends base.html. It
has either `RANKING`, a subclass of `Ranking`, or its own `table(results)` and perhaps `summary(results)`.
"""

from calibrant.report.pages import notebook_html, render, summary, table

__all__ = ["notebook_html", "render", "summary", "table"]
