"""Here `make_app` and `make_module_app` give databases that are watched through their WAL."""

import pytest

from tests.conftest import applications
from tests.wal.support import WatchedApplication


@pytest.fixture
def make_app(cluster):
    yield from applications(cluster, WatchedApplication)


@pytest.fixture(scope="module")
def make_module_app(cluster):
    yield from applications(cluster, WatchedApplication)
