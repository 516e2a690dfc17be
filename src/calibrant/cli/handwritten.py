"""The commands that are not yet built from their functions. To convert one, delete its line."""

import typer

from calibrant.cli import audits, distill, tune

HANDWRITTEN = {
    # Training and research.
    "audit errors": audits.errors,
    "audit tempering": audits.tempering,
    "distill": distill.distill,
    "tune": tune.tune,
}


def handwritten(name: str):  # type: ignore[no-untyped-def]
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(cls=distill.ManyTeachers if name == "distill" else None)(HANDWRITTEN[name])
    return typer.main.get_command(app)
