"""What became of the units of rows, such as entities, in words."""

from collections.abc import Iterator, Mapping
from typing import Any


def unit_findings(results: Mapping[str, Any]) -> Iterator[str]:
    """A sentence for each split."""

    def figures(counts: Mapping[str, Any]) -> str:
        known = [f"{key} {counts[key]['value']:.1%}" for key in ("precision", "recall") if counts[key]]
        return f"{counts['count']:,}" + f" ({', '.join(known)})" * bool(known)

    for split, counts in results.get("units", {}).get("splits", {}).items():
        kept = f", and the predictor keeps {figures(counts['kept'])}" if counts["kept"] else ""
        yield (
            f"There are {counts['true']:,} {results['units']['name']} in {split}. The model finds "
            f"{figures(counts['found'])}{kept}."
        )
