"""A relay to PostgreSQL that goes silent for its open connections, while new ones work."""

import psycopg
import pytest

from benchmarks.drill.proxy import Proxy
from tests.limits.notes import (
    EACH,
    SCHEMA,
    WHOLE,
    is_ready,
    open_again,
    refused,
    saved,
    write,
)
from tests.support.sidecar import eventually

LIVE = EACH.replace("op: insert", "op: insert, where: new.id in (select id from notes)")


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


@pytest.fixture(scope="module")
def sidecar(app, proxy, serve_module):
    urls = {"database": proxy.instead_of(app.agent_url), "ledger": proxy.instead_of(app.ledger_url)}
    return serve_module(app, LIVE, WHOLE, limits={"lease_seconds": 10}, **urls)


def writers(app):
    return app.sql("select from pg_locks where relation = 'notes'::regclass")


def test_every_wait_ends_and_the_sidecar_goes_on(app, sidecar, proxy):
    run, held, idle = sidecar.open(), sidecar.open("whole"), sidecar.open("whole")
    write(sidecar, run)
    write(sidecar, held, gap=100)
    write(sidecar, idle, gap=200)
    sidecar.post(f"/v1/runs/{run}/check")  # so that a reader is connected
    with sidecar.connect() as old:
        proxy.silence()
        judged = sidecar.finish(held)
        refused(old.execute, "select", error=psycopg.OperationalError)
    assert (judged["verdict"], judged["committed"]) == ("error", False)
    eventually(lambda: not writers(app) and is_ready(sidecar))
    write(sidecar, run)
    assert (sidecar.finish(run)["verdict"], saved(sidecar, run)) == ("pass", 2)
    assert sidecar.finish(idle)["verdict"] == "error"


def test_a_rule_whose_connection_went_silent_is_asked_again(sidecar, proxy):
    run = open_again(sidecar)
    write(sidecar, run)
    sidecar.post(f"/v1/runs/{run}/check")  # so that a reader is connected
    proxy.silence()
    judged = sidecar.finish(run)
    assert (judged["verdict"], judged["errors"]) == ("pass", [])
    eventually(lambda: is_ready(sidecar))


@pytest.mark.long
def test_one_silent_session_harms_no_other(app, sidecar, proxy):
    run = open_again(sidecar)
    with sidecar.connect(None, False) as other:
        other.execute("insert into notes values (-1, 'other')")
        proxy.at_next("silent")
        refused(write, sidecar, run, error=psycopg.OperationalError)
    assert (sidecar.finish(run)["verdict"], saved(sidecar, run)) == ("fail", 0)
    assert saved(sidecar, "other") == 1
    eventually(lambda: not writers(app))


@pytest.mark.long
def test_a_silent_ledger_alone_is_reconnected(app, cluster, serve_module):
    with Proxy(cluster.port) as proxy:
        sidecar = serve_module(app, EACH, ledger=proxy.instead_of(app.ledger_url))
        run = sidecar.open()
        proxy.silence()
        assert sidecar.finish(sidecar.open())["verdict"] == "fail"
        assert sidecar.http.get("/v1/runs/unknown").status_code == 404
        assert sidecar.finish(run)["verdict"] == "fail"
        sidecar.stop()


@pytest.mark.parametrize("is_dark", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.long
def test_it_exits_on_sigterm(app, sidecar, proxy, is_dark):
    if sidecar.process.poll() is not None:
        sidecar.start()
    run = open_again(sidecar)
    write(sidecar, run)
    write(sidecar, sidecar.open("whole"), gap=300)
    proxy.silence(new_ones_too=is_dark)
    sidecar.process.terminate()
    assert sidecar.process.wait(60) == 0
    eventually(lambda: not writers(app))
