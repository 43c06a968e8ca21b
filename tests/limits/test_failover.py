"""PostgreSQL's address leads to a standby, or to a server that lacks what it had confirmed."""

import signal

import psycopg
import pytest

from benchmarks.drill.standby import Standby, promote
from statewatch.database.cluster import Cluster
from tests.limits.notes import (
    EACH,
    SCHEMA,
    WHOLE,
    admin,
    ended,
    is_ready,
    open_again,
    readiness,
    refused,
    saved,
    write,
)
from tests.support.sidecar import eventually


@pytest.fixture(scope="module")
def cluster():
    with Cluster({"wal_writer_delay": "10s"}) as started:
        yield started


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


@pytest.fixture(scope="module")
def sidecar(app, proxy, serve_module):
    urls = {"database": proxy.instead_of(app.agent_url), "ledger": proxy.instead_of(app.ledger_url)}
    return serve_module(app, EACH, WHOLE, **urls)


@pytest.fixture(scope="module")
def standby(cluster, sidecar):
    with Standby(cluster) as started:
        yield started


def test_the_address_leads_to_a_standby_for_a_while(cluster, sidecar, proxy, standby):
    run = sidecar.open()
    write(sidecar, run)
    proxy.lead_to(standby.port)
    assert "standby" in refused(write, sidecar, run, error=psycopg.OperationalError)
    proxy.hang_up()
    eventually(lambda: "standby" in readiness(sidecar))
    assert "standby" in refused(write, sidecar, run, error=psycopg.OperationalError)
    assert sidecar.http.post("/v1/runs", json={"workflow": "support"}).status_code == 503
    proxy.lead_to(cluster.port)
    eventually(lambda: is_ready(sidecar))
    write(sidecar, run)
    assert (sidecar.finish(run)["verdict"], saved(sidecar, run)) == ("pass", 2)


def test_a_failover_that_loses_a_commit_is_no_pass(cluster, sidecar, standby):
    whole, partial, lost, during = (open_again(sidecar) for _ in range(4))
    held = sidecar.open("whole")
    write(sidecar, whole)
    write(sidecar, partial)
    standby.catch_up()
    standby.fall_behind()
    unknown = sidecar.open()
    for run in (partial, lost, during, unknown, held):
        write(sidecar, run)
    assert sidecar.finish(held)["committed"]
    cluster.stop(signal.SIGQUIT)
    assert sidecar.finish(during)["verdict"] == "error"
    standby.take_the_primarys_place()
    promote(cluster)
    eventually(lambda: is_ready(sidecar))

    assert sidecar.finish(whole)["verdict"] == "pass"
    for run in (partial, lost, unknown):
        judged = sidecar.finish(run)
        assert judged["verdict"] == "error" and "lost commits" in str(judged["errors"])
        assert judged["committed"] == (run == partial)
    # Its ending went with its commit, so it is ended again, as what is left of it.
    eventually(lambda: sidecar.get(held).get("verdict") == "error")
    assert not ended(sidecar, held)["committed"] and not saved(sidecar, held)


@pytest.mark.long
def test_a_crash_that_loses_an_asynchronous_commit_is_no_pass(app, cluster, sidecar):
    for _ in range(5):  # another session's commit may flush this one too
        run = open_again(sidecar)
        admin(app, "checkpoint")
        with sidecar.connect(run) as connection:
            connection.execute("set synchronous_commit = off")
            connection.execute(
                "insert into notes select coalesce(max(id), 0) + 1, %s from notes", [run]
            )
            cluster.stop(signal.SIGQUIT)
        cluster.start()
        eventually(lambda: open_again(sidecar) and is_ready(sidecar))
        verdict = sidecar.finish(run)["verdict"]
        assert verdict == ("pass" if saved(sidecar, run) else "error")
        if verdict == "error":
            return
    pytest.fail("no commit was lost")
