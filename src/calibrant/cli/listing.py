"""`calibrant methods`."""

import json
from typing import Annotated

from rich.console import Console
from rich.table import Table

import calibrant
from calibrant.cli.options import flag
from calibrant.core.task import TASK_KINDS


def methods(as_json: Annotated[bool, flag("--json", "Print JSON.")] = False) -> None:
    """List the methods, and what each needs."""
    if as_json:
        print(json.dumps(calibrant.list_methods(), indent=1))
        return
    table = Table("method", "needs", "default", "what it does", box=None, pad_edge=False)
    for method in calibrant.list_methods():
        tasks = "" if len(method["tasks"]) == len(TASK_KINDS) else f" For {', '.join(method['tasks'])}."
        table.add_row(
            method["name"], method["needs"], "yes" if method["default"] else "no", method["summary"] + tasks
        )
    Console().print(table)
