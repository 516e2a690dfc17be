import functools

import pytest

from tests.tiny_models import tiny_classifier


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A family's saved tiny classifier, built once. Tests must not change it."""
    return functools.cache(lambda family: tiny_classifier(tmp_path_factory.mktemp(family), family))
