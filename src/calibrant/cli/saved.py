"""The commands that take a saved predictor: `predict`, `evaluate` and `export`."""

from typing import Annotated

import typer

from calibrant.cli.options import argument, option

Saved = Annotated[str, argument("DIR", "A predictor, or the --out folder that holds it.")]
Data = Annotated[str, argument("FILE", "A file of rows, or a glob of files.")]
Model = Annotated[str | None, typer.Option("--model", metavar="MODEL", help="The model, if it has moved.")]
Adapter = Annotated[str | None, option("DIR", "The model's adapter, if it has moved.")]
Member = Annotated[list[str] | None, option("DIR", "Each ensemble member in turn, if they have moved.")]
