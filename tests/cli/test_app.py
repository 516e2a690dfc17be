import subprocess
import sys

_EVERY_HELP = """
import sys
from calibrant.cli.app import app
from calibrant.commands.registry import SECTIONS

for name in ["", *(name for names in SECTIONS.values() for name in names)]:
    app([*name.split(), "--help"], standalone_mode=False)
assert not {"torch", "pandas", "matplotlib", "numpy"} & set(sys.modules)
"""


def test_help_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-c", _EVERY_HELP], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "calibrant audit errors run" in done.stdout
