import gc
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_configure():
    gc.set_threshold(50_000, 20, 20)  # Each full collection walks all of torch and Transformers.


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """The folder of public data and reference models beside the checkout."""
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the public data and reference models in ../shared")
    return SHARED


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CALIBRANT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session", autouse=True)
def private_cache_for_wider_fixtures(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CALIBRANT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CALIBRANT_STATE", str(tmp_path_factory.mktemp("state")))
        yield
