import pytest

from tests.database.support import EVENTS, TICKETS, run_sql

pytestmark = pytest.mark.by_version

PUBLISHED = "select tablename from pg_publication_tables where pubname = 'statewatch' order by 1"


def test_it_publishes_the_tables_for_a_role_that_reads(make_app):
    app = make_app(TICKETS + EVENTS)
    app.install()
    assert app.sql(PUBLISHED) == [("events_eu",), ("events_us",), ("tickets",)]
    assert run_sql(app.watcher_url, "select count(*) from tickets") == [(0,)]
    assert run_sql(app.ledger_url, "select count(*) from statewatch.inbox") == [(0,)]
