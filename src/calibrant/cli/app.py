"""The command line, and its exit statuses."""

import logging
import sys
from typing import Annotated

import typer

import calibrant
from calibrant.cli import answer, audits, compare, fuse, listing, saved, training, tune
from calibrant.cli.distill import ManyTeachers, distill
from calibrant.cli.output import LogHandler, shout
from calibrant.core.errors import InputError
from calibrant.core.memory import is_out_of_memory

app = typer.Typer(
    help="Find out how far to trust a trained model, and ship honest probabilities.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(compare.demo)
app.command()(compare.compare)
app.command()(saved.predict)
app.command()(saved.evaluate)
app.command()(saved.export)
app.command()(answer.answer)
app.command()(training.pretrain)
app.command()(training.finetune)
app.command(cls=ManyTeachers)(distill)
app.command()(fuse.fuse)
app.command()(training.hellaswag)
app.command()(tune.tune)
app.add_typer(training.study, name="study")
app.command()(listing.methods)
app.add_typer(audits.audit, name="audit")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"calibrant {calibrant.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 when done, 2 if the input is at fault, and 1 for anything else."""
    log, handler = logging.getLogger("calibrant"), LogHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="calibrant")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "Lower --max-length, or --micro-batch when training, or use fewer rows or a smaller model."
        shout(f"Error: out of memory. {advice}", "red")
        sys.exit(1)
    except (InputError, OSError) as error:
        shout(f"Error: {error}", "red")
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        log.removeHandler(handler)
