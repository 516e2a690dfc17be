"""The two files of pins against the ranges that users get."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[2]


def ranges():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    needs = (Requirement(line) for lines in (project["dependencies"], *extras) for line in lines)
    return {canonicalize_name(need.name): need.specifier for need in needs}


def pins(file):
    lines = (ROOT / file).read_text(encoding="utf-8").splitlines()
    pairs = (line.split("==") for line in lines if not line.startswith("#"))
    return {canonicalize_name(name): Version(version) for name, version in pairs}


def test_the_oldest_pins_are_the_lower_bounds():
    lowest = {
        name: max(Version(bound.version) for bound in bounds if bound.operator == ">=")
        for name, bounds in ranges().items()
    }
    assert pins("constraints-oldest.txt") == lowest


def test_the_tested_pins_are_within_the_ranges():
    tested = pins("constraints.txt")
    assert [name for name, bounds in ranges().items() if tested[name] not in bounds] == []
