"""A sidecar that is frozen or cut off, with no other to clean up after it."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psycopg
import pytest

from tests.limits.notes import EACH, SCHEMA, SLOW, WHOLE, is_ready, open_again, refused, write
from tests.support.sidecar import eventually

LEASE = 3
SLACK = 2  # for a busy machine; without the protection, a lock is held for good
TOUCH = "update notes set text = '60' where id = %s"


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(f"{SCHEMA}; insert into notes select generate_series(1, 20)")


@pytest.fixture(scope="module")
def sidecar(app, proxy, serve_module):
    limits = {"lease_seconds": LEASE, "judge_seconds": 60}
    urls = {"database": app.agent_url, "ledger": app.ledger_url}
    urls = {key: proxy.instead_of(url) for key, url in urls.items()}
    return serve_module(app, EACH, WHOLE, SLOW, limits=limits, **urls)


@contextmanager
def frozen(sidecar, proxy):
    sidecar.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        sidecar.process.send_signal(signal.SIGCONT)


@contextmanager
def cut_off(sidecar, proxy):
    proxy.silence(new_ones_too=True)
    try:
        yield
        eventually(lambda: not is_ready(sidecar))
    finally:
        proxy.let_new_ones_through()


def locked(app):
    free = app.sql("select id from notes for update skip locked")
    return set(range(1, 21)) - {row[0] for row in free}


def hold_rows_in_every_way(sidecar, stack, threads):
    """Rows 1 to 9. Returns the connections with a transaction to commit, and the running work."""

    def connect(run=None, autocommit=False):
        connection = sidecar.connect(run, autocommit)
        stack.callback(connection.close)
        return connection

    explicit, unprotected, reading = connect(), connect(), connect()
    explicit.execute(TOUCH, [1])
    unprotected.execute("select set_config('idle_in_transaction_session_timeout', '0', false)")
    unprotected.execute("set tcp_user_timeout = 0; select pg_advisory_unlock_all()")
    unprotected.execute(TOUCH, [2])
    reading.execute("select from notes where id = 3 for update")
    connect(sidecar.open("whole"), True).execute(TOUCH, [4])

    pipeline = connect(autocommit=True).pgconn  # which stops before its Sync
    pipeline.enter_pipeline_mode()
    pipeline.send_query_params(b"update notes set text = '60' where id = 5", None)
    pipeline.send_flush_request()
    pipeline.flush()
    copying, unread = connect(), connect()
    copying.execute(TOUCH, [6])
    copying.pgconn.exec_(b"copy notes from stdin")
    unread.execute(TOUCH, [7])
    unread.pgconn.send_query(b"select repeat('x', 100000) from generate_series(1, 10000)")

    running = [
        (connect(None, True), "update notes set text = '60' where id = 8; select pg_sleep(60)"),
        (connect(sidecar.open("slow"), True), "update notes set text = '60' where id = 9"),
    ]
    # One of these may get the row in the moment before its own session is ended.
    queued = [connect() for _ in range(3)]
    for connection in queued:
        threads.submit(connection.execute, "update notes set text = '60' where id = 1")
    work = [threads.submit(connection.execute, sql) for connection, sql in running]
    return [explicit, unprotected, *queued], work


@pytest.mark.parametrize("fault", [frozen, pytest.param(cut_off, marks=pytest.mark.long)])
def test_every_lock_is_free_within_the_lease(app, sidecar, proxy, fault):
    eventually(lambda: is_ready(sidecar))
    with ExitStack() as stack, ThreadPoolExecutor(8) as threads:
        uncommitted, work = hold_rows_in_every_way(sidecar, stack, threads)
        eventually(lambda: locked(app) == set(range(1, 10)))
        with fault(sidecar, proxy):
            eventually(lambda: not locked(app), LEASE + SLACK)
        for connection in uncommitted:
            refused(connection.commit, error=psycopg.OperationalError)
        assert all(isinstance(each.exception(30), psycopg.OperationalError) for each in work)
    eventually(lambda: is_ready(sidecar))
    assert app.sql("select from notes where text = '60'") == []
    run = open_again(sidecar)
    write(sidecar, run)
    assert sidecar.finish(run)["verdict"] == "pass"


def test_a_healthy_sidecar_leaves_timeouts_to_its_clients(app, sidecar):
    eventually(lambda: is_ready(sidecar))
    with sidecar.connect(None, False) as patient, sidecar.connect(None, False) as hasty:
        assert patient.execute("show idle_in_transaction_session_timeout").fetchone() == ("0",)
        patient.execute("update notes set text = 'late' where id = 10")
        hasty.execute("set idle_in_transaction_session_timeout = 500")
        with ThreadPoolExecutor() as threads, sidecar.connect() as slow:
            sleeping = threads.submit(slow.execute, "select pg_sleep(%s)", [LEASE])
            time.sleep(LEASE + 0.2)
            sleeping.result()
        refused(hasty.execute, "select", error=psycopg.Error)
    assert app.sql("select text from notes where id = 10") == [("late",)]


def test_the_watchman_comes_back_and_holds_no_snapshot_for_long(app, sidecar):
    def watchman():
        with psycopg.connect(app.agent_url, autocommit=True) as connection:
            return connection.execute(
                "select pid, xact_start from pg_stat_activity where usename = current_user "
                "and application_name = 'statewatch watchman' and state = 'active'"
            ).fetchone()

    pid, began = eventually(watchman)
    eventually(lambda: watchman()[1] not in (began, None))
    with psycopg.connect(app.agent_url, autocommit=True) as connection:
        connection.execute("select pg_cancel_backend(%s)", [pid])
    eventually(lambda: (found := watchman()) and found[0] != pid)
