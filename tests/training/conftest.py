import pytest

from calibrant import report
from calibrant.training import loop
from tests.tiny_models import tiny_classifier
from tests.training.samples import prose


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """A function from a family to the folder of a tiny model, whose own head has five outputs."""
    root = tmp_path_factory.mktemp("backbones")

    def of(family="bert"):
        if not (root / family).exists():
            tiny_classifier(root / family, family, labels=5, initializer_range=0.15)
        return root / family

    return of


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "prose.txt"
    path.write_text(prose(6000))
    return path


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes longer than training a tiny model."""
    monkeypatch.setattr(report, "render", lambda *_: {"report.html": b""})


class Killed(BaseException):
    pass


@pytest.fixture
def kill(monkeypatch):
    """A function that runs a command until it has made `steps` steps, with a checkpoint after each."""

    def run(command, steps):
        left, step = iter(range(steps)), loop._Run.step

        def step_or_die(self):
            if next(left, None) is None:
                raise Killed
            step(self)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
            patch.setattr(loop._Run, "step", step_or_die)
            command()

    return run
