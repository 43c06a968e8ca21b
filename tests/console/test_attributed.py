import pytest

from tests.conftest import applications
from tests.wal.shop import SCHEMA, cancel, cancelled, write
from tests.wal.support import WatchedApplication

KNOWN = """
name: orders
require: [{name: known, table: orders, check: exists (select from orders where id = new.id)}]
"""


@pytest.fixture(scope="module")
def make_module_app(cluster):
    yield from applications(cluster, WatchedApplication)


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


@pytest.mark.long
def test_a_run_from_the_wal_says_what_is_inferred_and_what_is_not_exact(app, serve_module, reader):
    sidecar = serve_module(app, KNOWN)
    run = sidecar.open(expect=cancelled(12))
    write(app, cancel(12))
    write(app, cancel(13), run)
    sidecar.finish(run)
    sidecar.stop()
    words = reader.read(f"/runs/{run}")
    assert "12 inferred from scope" in words
    assert "13 by tag" in words
    assert "Not exact: orders/known" in words
