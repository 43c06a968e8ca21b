import itertools
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from statewatch.database.cluster import Cluster
from tests.support.application import Application
from tests.support.release import IS_RELEASE, SEED
from tests.support.sidecar import Sidecar

settings.register_profile(
    "seeded",
    derandomize=not IS_RELEASE,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A worker takes a whole file at a time. These take longest, so they must not be left until last.
SLOW_FILES = (
    "tests/replay/",
    "tests/gate/test_same_as_direct.py",
    "tests/limits/",
    "tests/project/test_installs.py",
    "tests/deployment/",
    "tests/demo/",
)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if IS_RELEASE:
        config.option.hypothesis_seed = str(SEED)


def pytest_terminal_summary(terminalreporter):
    if IS_RELEASE:
        terminalreporter.write_line(f"To repeat this run: make test-release SEED={SEED}")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(SLOW_FILES))


@pytest.fixture(scope="session")
def cluster():
    settings = {"max_connections": "200", "max_prepared_transactions": "2", "wal_level": "logical"}
    with Cluster(settings | {"max_replication_slots": "20", "max_wal_senders": "20"}) as started:
        yield started


def applications(cluster, kind=Application):
    made = []

    def make(schema_sql="", **options):
        made.append(kind(cluster, schema_sql, **options))
        return made[-1]

    yield make
    for app in made:
        app.drop()


def _sidecars(folder):
    started, numbers = [], itertools.count()

    def serve(app, *policies, **config):
        started.append(Sidecar(app, folder / f"sidecar-{next(numbers)}", *policies, **config))
        return started[-1].start()

    yield serve
    for sidecar in started:
        sidecar.stop()
    for sidecar in started:
        assert "Traceback" not in sidecar.log(), sidecar.log()


@pytest.fixture
def make_app(cluster):
    """make_app(schema_sql) gives a new database on which `init` has run."""
    yield from applications(cluster)


@pytest.fixture
def serve(make_app, tmp_path):
    """serve(app, *policy_texts, **config) starts a sidecar."""
    yield from _sidecars(tmp_path)


@pytest.fixture(scope="module")
def make_module_app(cluster):
    yield from applications(cluster)


@pytest.fixture(scope="module")
def serve_module(make_module_app, tmp_path_factory):
    """Like `serve`, for one sidecar that a module's tests share."""
    yield from _sidecars(tmp_path_factory.mktemp("sidecars"))


@pytest.fixture(scope="session")
def corpus():
    """The folder of recorded runs, which is not part of the project."""
    folder = os.environ.get("STATEWATCH_CORPUS")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the replay corpus: set STATEWATCH_CORPUS to its folder")
    return Path(folder).resolve()
