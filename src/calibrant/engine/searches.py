"""The rows on which `tune` chose a method's settings. No guarantee for that method may rest on them."""

import hashlib
import json
from collections.abc import Iterable

from calibrant.core.files import atomic
from calibrant.core.results import strict
from calibrant.engine.choices import Choice
from calibrant.models.loading.provenance import Seen, records_folder


def remember_search(choice: Choice, hashes: frozenset[str]) -> None:
    known = searched_rows([choice]).selected
    with atomic(records_folder() / _name(choice)) as temporary:
        temporary.write_text("\n".join(sorted(known | hashes)), encoding="utf-8")


def searched_rows(choices: Iterable[Choice]) -> Seen:
    """A method's default settings were not chosen on these rows, even if a search ended on them."""
    tuned = [choice for choice in choices if choice.method != choice.entry.build({})]
    paths = [records_folder() / _name(choice) for choice in tuned]
    return Seen(
        selected=frozenset(row for path in paths if path.is_file() for row in path.read_text("utf-8").split())
    )


def _name(choice: Choice) -> str:
    settings = json.dumps([choice.entry.name, strict(choice.method.settings())], sort_keys=True, default=str)
    return f"{hashlib.sha256(settings.encode()).hexdigest()}.search"
