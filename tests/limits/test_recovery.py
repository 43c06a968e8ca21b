"""Each kind of fault on its own, with what the caller and the ledger are left with."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest

from statewatch.database.cluster import Cluster
from tests.limits.notes import (
    EACH,
    SCHEMA,
    SLOW,
    WHOLE,
    admin,
    ended,
    is_ready,
    open_again,
    refused,
    saved,
    start_call,
    write,
)
from tests.mcp.support import Mcp, command
from tests.support.sidecar import eventually


@pytest.fixture(scope="module")
def cluster():
    """One of its own, since these tests stop it and change its roles."""
    with Cluster() as started:
        yield started


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


@pytest.fixture(scope="module")
def sidecar(app, proxy, serve_capped):
    tools = {"tools": {"command": command("unruly")}}
    return serve_capped(app, EACH, WHOLE, SLOW, mcp=tools, database=proxy.instead_of(app.agent_url))


@pytest.fixture(scope="module")
def other(app, serve_capped):
    """Its lease runs out quickly, and it has a ledger login of its own."""
    admin(app, "create role other_ledger login password 'other' in role statewatch_ledger")
    ledger = app.cluster.url(app.name, "other_ledger", "other")
    return serve_capped(app, EACH, WHOLE, ledger=ledger, limits={"lease_seconds": 3})


@contextmanager
def locked_out(app, role):
    admin(app, f"alter role {role} nologin")
    admin(app, f"select pg_terminate_backend(pid) from pg_stat_activity where usename = '{role}'")
    try:
        yield
    finally:
        admin(app, f"alter role {role} login")


def entered(app, run):
    """How many of the run's entries are marked committed, and its endings."""
    app.sql("select statewatch.seal()")
    return app.sql(
        "select count(*) filter (where (body::json ->> 'committed')::bool), "
        "array_agg(ending) filter (where ending is not null) "
        "from statewatch.entries where run = %s",
        [run],
    )[0]


@pytest.mark.parametrize(("moment", "rows"), [("before", 0), ("late", 1), ("after", 1)])
def test_a_commit_without_a_reply_is_settled(app, sidecar, proxy, moment, rows):
    run, cut = sidecar.open(), proxy.at_next(moment)
    refused(write, sidecar, run, error=psycopg.OperationalError)
    judged = sidecar.finish(run)
    assert cut.wait(10)
    assert (judged["verdict"], len(judged["changes"])) == ("pass" if rows else "fail", rows)
    assert (saved(sidecar, run), entered(app, run)) == (rows, (rows, ["completed"]))


@pytest.mark.parametrize(("moment", "rows"), [("before", 0), ("late", 1), ("after", 1)])
def test_a_held_commit_without_a_reply_is_settled(app, sidecar, proxy, moment, rows):
    run = sidecar.open("whole")
    write(sidecar, run)
    cut = proxy.at_next(moment)
    judged = sidecar.finish(run)
    assert cut.wait(10)
    assert (judged["verdict"], judged["committed"]) == ("pass" if rows else "error", bool(rows))
    assert (saved(sidecar, run), entered(app, run)) == (rows, (rows, ["completed"]))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGQUIT])
def test_open_runs_outlive_a_restart_of_postgresql(app, cluster, sidecar, how):
    run, held = sidecar.open(), sidecar.open("whole")
    write(sidecar, run)
    write(sidecar, held)
    cluster.stop(how)
    try:
        assert "Cannot connect" in refused(write, sidecar, run, error=psycopg.OperationalError)
        assert sidecar.http.post("/v1/runs", json={"workflow": "support"}).status_code == 503
        assert sidecar.http.get(f"{sidecar.metrics_url}/healthz").status_code == 200
    finally:
        cluster.start()
    sidecar.finish(open_again(sidecar))
    write(sidecar, run)
    assert "rolled back" in refused(write, sidecar, held, error=psycopg.OperationalError)
    judged, lost = sidecar.finish(run), sidecar.finish(held)
    assert (judged["verdict"], len(judged["changes"]), saved(sidecar, run)) == ("pass", 2, 2)
    assert (lost["verdict"], lost["committed"], saved(sidecar, held)) == ("error", False, 0)
    assert (entered(app, run), entered(app, held)) == ((2, ["completed"]), (0, ["completed"]))


def test_a_transaction_id_that_a_crash_gave_to_another_is_not_believed(
    app, cluster, sidecar, proxy
):
    run = open_again(sidecar, "slow")
    with sidecar.connect(run) as connection, ThreadPoolExecutor() as threads:
        with locked_out(app, "statewatch_ledger"):
            admin(app, f"alter role {app.role} nologin")
            crash = proxy.at_next(lambda: cluster.stop(signal.SIGQUIT))
            # The policy's check sleeps, so the crash comes before the COMMIT in the same flight.
            writing = threads.submit(connection.execute, "insert into notes values (0, '', '4')")
            assert crash.wait(30)
            cluster.start()
            admin(app, f"alter role {app.role} login")  # which takes that id, and commits
            time.sleep(1)
        assert isinstance(writing.exception(), psycopg.OperationalError)
    assert sidecar.finish(run)["changes"] == []


def test_open_runs_go_on_without_the_ledger_login(app, sidecar):
    run = open_again(sidecar)
    with locked_out(app, "statewatch_ledger"):
        assert sidecar.http.post("/v1/runs", json={"workflow": "support"}).status_code == 503
        write(sidecar, run)
        assert "polite" in refused(write, sidecar, run, "rude")
        assert sidecar.finish(run)["verdict"] == "pass"
        eventually(lambda: not is_ready(sidecar))
        assert entered(app, run) == (1, None)
    eventually(lambda: is_ready(sidecar) and entered(app, run) == (1, ["completed"]))
    decisions = "select decision from statewatch.entries where run = %s and kind = 'decision'"
    assert sorted(app.sql(decisions, [run])) == [("allowed",), ("blocked",)]


def test_a_run_belongs_to_one_sidecar(sidecar, other):
    run = open_again(other)
    answers = [
        sidecar.http.post("/v1/runs", json={"workflow": "support", "id": run}),
        sidecar.http.get(f"/v1/runs/{run}"),
        sidecar.http.patch(f"/v1/runs/{run}", json={"params": {"a": 1}}),
        sidecar.http.post(f"/v1/runs/{run}/calls", json={"tool": "note", "arguments": {}}),
        sidecar.http.post(f"/v1/runs/{run}/check"),
        sidecar.http.post(f"/v1/runs/{run}/finish", json={"ending": "completed"}),
        (client := Mcp(sidecar, "tools")).post(client.calling("say", run, text="hello")),
    ]
    assert [answer.status_code for answer in answers] == [409] * len(answers)
    write(other, run)
    judged = other.finish(run)
    assert (judged["verdict"], saved(sidecar, run)) == ("pass", 1)
    assert sidecar.get(run) == judged


def test_a_sidecar_that_lost_its_lease_commits_nothing_for_its_runs(app, sidecar, other):
    run, held = open_again(other), other.open("whole")
    write(other, run)
    write(other, held, gap=100)
    start_call(other, run)  # its tool server is at work throughout
    with locked_out(app, "other_ledger"):
        assert ended(sidecar, run)["ending"] == ended(sidecar, held)["ending"] == "abandoned"
        refused(write, other, run, error=psycopg.Error)
    fresh = open_again(other)
    # Were these unattributed, the first would get past its policy and the second be half a job.
    assert "ended before it committed" in refused(write, other, None, "rude")
    assert "was abandoned" in refused(write, other, held)
    write(other, fresh)
    assert other.finish(fresh)["verdict"] == "pass"
    assert (entered(app, run), entered(app, held)) == ((1, ["abandoned"]), (0, ["abandoned"]))
    assert (saved(other, run), saved(other, held)) == (1, 0)


def test_the_runs_of_a_killed_sidecar_are_judged_by_another(app, sidecar, other):
    done, undone, held = open_again(other), other.open(), other.open("whole")
    write(other, done)
    write(other, held)
    other.process.kill()
    judged = [ended(sidecar, run) for run in (done, undone, held)]
    assert {run["ending"] for run in judged} == {"abandoned"}
    assert [run["verdict"] for run in judged] == ["pass", "fail", "error"]
    assert not judged[2]["committed"] and not saved(sidecar, held)

    # An agent that goes on with its run does not escape the run's policies.
    assert "was abandoned" in refused(write, sidecar, done, "rude")
    client = Mcp(sidecar, "tools")
    assert client.post(client.calling("say", done, text="hello")).status_code == 409
    assert sidecar.finish(done) == judged[0]


@pytest.mark.long
def test_an_orphan_waits_for_the_database_to_be_judged(app, sidecar, serve_capped):
    live = EACH.replace("count: {min: 1}", "where: new.id in (select id from notes)")
    doomed = serve_capped(app, live, limits={"lease_seconds": 3})
    run = doomed.open()
    write(doomed, run)
    owner = "select sidecar from statewatch.open_runs where id = %s"
    first_owner = app.sql(owner, [run])
    with locked_out(app, app.role):
        doomed.process.kill()
        eventually(lambda: app.sql(owner, [run]) != first_owner and not is_ready(sidecar))
    assert ended(sidecar, run)["verdict"] == "pass"
