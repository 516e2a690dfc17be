import pytest

import calibrant
from calibrant import report
from tests.tiny_models import tiny_classifier
from tests.training.conftest import kill  # noqa: F401
from tests.training.samples import rows


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return tiny_classifier(tmp_path_factory.mktemp("backbone"), labels=5, initializer_range=0.15)


@pytest.fixture(scope="session")
def ensemble(backbone, tmp_path_factory):
    """A function from a kind of task to the folder of a model that has learned it: multi-class has three."""
    root = tmp_path_factory.mktemp("ensembles")

    def of(kind="multiclass"):
        if not (root / kind).exists():
            data = {"train": rows(256, 10, kind), "val": rows(30, 11, kind)}
            members = 3 if kind == "multiclass" else 1
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(report, "render", lambda *_: {})
                recipe = {"head": "pooled", "epochs": 2, "learning_rate": 5e-3, "micro_batch": 32}
                calibrant.finetune(backbone, **data, **recipe, members=members, out=root / kind)
        return root / kind

    return of


@pytest.fixture
def distill(backbone, tmp_path, monkeypatch):
    """`calibrant.distill` with small data and no figures, which take longer than the training."""
    monkeypatch.setattr(report, "render", lambda *_: {"report.html": b""})

    def run(teacher, kind="multiclass", student=backbone, out="student", **options):
        usual = {
            "unlabelled": rows(64, 0, kind)[["text"]],
            "val": rows(40, 1, kind),
            "test": rows(50, 2, kind),
            "blocks": 1,
            "epochs": 1,
            "learning_rate": 5e-3,
            "micro_batch": 32,
        }
        return calibrant.distill(student, teacher=teacher, out=tmp_path / out, **usual | options)

    return run
