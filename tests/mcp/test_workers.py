"""Pools: each worker serves a run of its own, and the gate knows it by its login."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from statewatch.database.cluster import free_port
from tests.mcp.conftest import listens
from tests.mcp.support import NEVER_SOLVED, PEERS, Mcp, command, messages, text, verdict_now
from tests.mcp.test_wrap import wrap  # noqa: F401
from tests.support.sidecar import eventually

pytestmark = pytest.mark.usefixtures("fresh_tickets")

JOBS = [*command("jobs"), "{database_url}"]
WRITES_AS_IT_STARTS = f"""
import psycopg, runpy, sys
with psycopg.connect(sys.argv[1]) as connection:
    connection.execute("update tickets set status = clock_timestamp() where id = 9")
runpy.run_path({str(PEERS / "jobs.py")!r})
"""


@pytest.fixture(scope="module")
def sidecar(serve_module, app):
    port = free_port()
    plain_url = f"host=127.0.0.1 port={port} dbname={app.name} user={app.role}"
    libpq = {"PGHOST": "127.0.0.1", "PGPORT": port, "PGDATABASE": app.name}
    servers = {
        "pool": {"command": JOBS, "workers": 2},
        "libpq": {"command": [*command("jobs"), ""], "env": libpq, "workers": 2},
        "plain": {"command": JOBS},
        "sticky": {"command": JOBS, "workers": 2, "sticky": True},
        "no-sql": {"command": JOBS, "workers": 2, "uses_database": False},
        "astray": {"command": [*command("jobs"), plain_url], "workers": 2},
    }
    limits = {"grace_seconds": 0.2}
    sidecar = serve_module(
        app, NEVER_SOLVED, mcp=servers, limits=limits, pg_listen=f"127.0.0.1:{port}"
    )
    sidecar.gate_url = f"postgresql://{app.role}@127.0.0.1:{port}/{app.name}"
    return sidecar


@pytest.fixture
def begin(tmp_path):
    """Begins a call of `work`, and returns what lets it go on and gives its result."""
    files = []

    def start(client, run, **arguments):
        files.append(file := tmp_path / f"go-{len(files)}")
        calling = client.calling("work", run, after=str(file), **arguments)
        answer = threads.submit(lambda: list(messages(client.post(calling))))
        eventually(file.with_suffix(".begun").exists)

        def go_on():
            file.touch()
            return answer.result() and answer.result()[-1]["result"]

        go_on.cancel = lambda: client.notify("notifications/cancelled", requestId=calling["id"])
        return go_on

    with ThreadPoolExecutor(8) as threads:
        yield start
        for file in files:
            file.touch()


def setting(id, status="hold"):
    return f"update tickets set status = '{status}' where id = {id}"


def ended(sidecar, run):
    """Its verdict, and the tickets that it has changed."""
    judged = sidecar.finish(run)
    return judged["verdict"], [change["key"]["id"] for change in judged["changes"]]


def state(client, run):
    return client.call("get_value", run)["structuredContent"]["text"]


def test_pools_and_a_plain_server_serve_runs_side_by_side(sidecar, begin):
    servers = ["pool", "pool", "libpq", "libpq", "plain"]
    runs = [sidecar.open() for _ in servers]
    calls = [
        begin(Mcp(sidecar, server), run, sql=setting(id))
        for id, (server, run) in enumerate(zip(servers, runs, strict=True), 1)
    ]
    assert sidecar.metric("statewatch_busy_workers") == 5
    for go_on in reversed(calls):  # the plain one first, before any worker has logged in
        assert text(go_on()) == "done"
    assert [ended(sidecar, run) for run in runs] == [("pass", [id]) for id in range(1, 6)]


def test_a_refusal_reaches_only_the_call_that_wrote(sidecar, begin):
    client, run = Mcp(sidecar, "pool"), sidecar.open()
    innocent = begin(Mcp(sidecar, "libpq"), run, sql=setting(2))
    assert "Put the ticket on hold" in text(client.call("work", run, sql=setting(1, "solved")))
    assert text(innocent()) == "done"
    assert ended(sidecar, run) == ("pass", [2])


def test_held_runs_at_two_workers(sidecar, app, begin):
    client = Mcp(sidecar, "pool")
    rehearsal, real = sidecar.open(rehearse=True), sidecar.open()
    calls = [begin(client, rehearsal, sql=setting(1)), begin(client, real, sql=setting(2))]
    assert [text(go_on()) for go_on in calls] == ["done", "done"]
    assert [ended(sidecar, rehearsal), ended(sidecar, real)] == [("pass", [1]), ("pass", [2])]
    assert app.sql("select id from tickets where status = 'hold'") == [(2,)]


@pytest.mark.parametrize("server", ["pool", "no-sql"])
def test_a_run_comes_back_to_its_worker(sidecar, server):
    client, runs = Mcp(sidecar, server), [sidecar.open(), sidecar.open()]
    for run in runs:
        client.call("work", run, text=run)
    assert [state(client, run) for run in runs * 2] == runs * 2
    for run in runs:
        sidecar.finish(run)


@pytest.mark.parametrize("server", ["pool", "sticky"])
def test_only_a_sticky_run_waits_for_its_worker(sidecar, begin, server):
    client, runs = Mcp(sidecar, server), [sidecar.open() for _ in range(3)]
    client.call("work", runs[0], text="mine")
    client.call("work", runs[1], text="another's")
    go_on = begin(client, runs[2])
    with ThreadPoolExecutor() as threads:
        found = threads.submit(state, client, runs[0])
        if server == "sticky":
            eventually(lambda: sidecar.metric("statewatch_queued_calls", queue=server) == 1)
            go_on()
        assert found.result() == ("mine" if server == "sticky" else "another's")
    go_on()
    for run in runs:
        sidecar.finish(run)


def test_an_unanswered_call_casts_doubt_on_its_own_worker_alone(sidecar, app, begin):
    client, late = Mcp(sidecar, "pool"), sidecar.open()
    hung = begin(client, late, sql=setting(1))
    hung.cancel()
    eventually(lambda: sidecar.metric("statewatch_doubted_workers", queue="pool") == 1)
    for id, server in enumerate(["pool", "pool", "plain"], 2):
        held = sidecar.open(rehearse=True)  # whose write would be refused if it were in doubt
        assert text(Mcp(sidecar, server).call("work", held, sql=setting(id))) == "done"
        assert ended(sidecar, held) == ("pass", [id])
    other = sidecar.open()
    meanwhile = begin(client, other)
    hung()
    eventually(lambda: verdict_now(sidecar, late) == "pass")
    meanwhile()
    assert [ended(sidecar, late), ended(sidecar, other)] == [("pass", [1]), ("pass", [])]


def test_a_worker_dies_alone_and_comes_back(sidecar, begin):
    client, runs = Mcp(sidecar, "pool"), [sidecar.open(), sidecar.open()]
    survivor = begin(client, runs[0], sql=setting(1))
    assert "exited with status 7" in text(client.call("work", runs[1], dies=True))
    assert text(client.call("work", runs[1], sql=setting(2))) == "done"
    assert text(survivor()) == "done"
    assert [ended(sidecar, run) for run in runs] == [("pass", [1]), ("pass", [2])]


def test_a_task_is_asked_about_at_its_worker(sidecar, begin, go):
    client, runs = Mcp(sidecar, "pool", modern=True), [sidecar.open(), sidecar.open()]
    tasks = [client.call("work", run, after=str(go))["taskId"] for run in runs]

    def statuses():
        asked = [client.ask(client.message("tasks/get", {"taskId": id})) for id in tasks]
        return [answer["result"]["status"] for answer in asked]

    assert statuses() == ["working", "working"]
    go.touch()
    eventually(lambda: statuses() == ["completed", "completed"])
    for run in runs:
        sidecar.finish(run)


def test_workers_without_their_login_pass_no_run_wrongly(sidecar, app, begin):
    client, alone = Mcp(sidecar, "astray"), sidecar.open()
    client.call("work", alone, sql=setting(1))
    assert ended(sidecar, alone) == ("pass", [1])

    runs = [sidecar.open(), sidecar.open(rehearse=True)]
    idle = begin(client, runs[0])
    client.call("work", runs[1], sql=setting(2))
    idle()
    judged = [sidecar.finish(run) for run in runs]
    assert [run["verdict"] for run in judged] == ["error", "error"]
    assert "astray.2" in json.dumps(judged[1]["errors"])
    assert app.sql("select id from tickets where status = 'hold'") == [(1,)]


def test_a_login_of_no_worker_is_refused(sidecar):
    with pytest.raises(psycopg.OperationalError, match=r"log in as pool\.1 to pool\.2"):
        sidecar.connect(user="pool.3")


def test_a_run_that_the_queue_refused_is_no_silent_failure(serve, app, begin):
    servers = {"pool": {"command": JOBS, "workers": 2}}
    sidecar = serve(app, mcp=servers, limits={"turn_seconds": 0.3})
    client = Mcp(sidecar, "pool")
    owed = {"table": "tickets", "op": "update", "key": {"id": 1}, "values": {"status": "hold"}}
    run = sidecar.open(expect=[owed])
    busy = [begin(client, sidecar.open()) for _ in range(2)]
    assert "limits.turn_seconds" in text(client.call("work", run, sql=setting(1)))
    for go_on in busy:
        go_on()
    client.call("get_value", run)  # so that its last call is no error
    judged = sidecar.finish(run)
    assert judged["verdict"] == "error" and "kept it waiting" in json.dumps(judged["errors"])
    assert sidecar.metric("statewatch_silent_failures_total") == 0
    assert sidecar.metric("statewatch_queue_refusals_total", queue="pool") == 1
    assert sidecar.metric("statewatch_queue_wait_seconds_count", queue="pool") == 4
    assert sidecar.metric("statewatch_queue_wait_seconds_sum", queue="pool") >= 0.29


@pytest.mark.long
def test_a_worker_in_doubt_is_better_than_a_refusal(serve, app, begin):
    servers = {"pool": {"command": JOBS, "workers": 2}}
    sidecar = serve(app, mcp=servers, limits={"turn_seconds": 1, "grace_seconds": 0.1})
    client = Mcp(sidecar, "pool")
    begin(client, sidecar.open()).cancel()
    begin(client, sidecar.open())
    eventually(lambda: sidecar.metric("statewatch_doubted_workers") == 1)
    assert text(client.call("work", sidecar.open())) == "done"
    assert sidecar.metric("statewatch_queue_wait_seconds_sum") >= 0.49


@pytest.mark.long
@pytest.mark.parametrize("modern", [False, True])
def test_a_worker_starts_when_needed_and_writes_for_no_run_meanwhile(serve, app, modern):
    program = [sys.executable, "-c", WRITES_AS_IT_STARTS, "{database_url}"]
    sidecar = serve(app, NEVER_SOLVED, mcp={"pool": {"command": program, "workers": 3}})
    client, runs = Mcp(sidecar, "pool", modern=modern), [sidecar.open(), sidecar.open()]
    for run in runs:
        state(client, run)
    assert [ended(sidecar, run) for run in runs] == [("pass", []), ("pass", [])]
    assert sidecar.metric("statewatch_commits_total", workflow="unattributed") == 2


@pytest.mark.long
def test_questions_of_two_workers_in_one_session(serve, app):
    sidecar = serve(app, mcp={"desk": {"command": command("desk"), "workers": 2}})
    client = Mcp(sidecar, "desk", elicitation={"form": {}})
    with (
        client.stream(client.calling("send_if_agreed", sidecar.open())) as first,
        client.stream(client.calling("send_if_agreed", sidecar.open())) as second,
    ):
        streams = {True: messages(first), False: messages(second)}
        questions = {agreed: next(stream) for agreed, stream in streams.items()}
        for agreed in (False, True):
            result = {"action": "accept", "content": {"agreed": agreed}}
            client.post({"jsonrpc": "2.0", "id": questions[agreed]["id"], "result": result})
            assert text(next(streams[agreed])["result"]) == f"agreed: {agreed}"


@pytest.mark.long
def test_wrap_with_workers(wrap, app, tmp_path, go):  # noqa: F811
    config = tmp_path / "statewatch.yaml"
    config.write_text("mcp: {wrapped: {workers: 2}}")
    wrapped = wrap(NEVER_SOLVED, *JOBS, flags=["--config", config])

    def work(run, **arguments):
        return {"name": "work", "arguments": arguments, "_meta": {"statewatch/run": run}}

    slow = work("slow", after=str(go), sql=setting(1))
    wrapped.send(json.dumps({"jsonrpc": "2.0", "id": "s", "method": "tools/call", "params": slow}))
    quick = wrapped.ask("tools/call", work("quick", sql=setting(2, "solved")))
    assert "Put the ticket on hold" in text(quick["result"])
    go.touch()
    assert text(wrapped.read()["result"]) == "done"
    assert wrapped.close() == 0


def test_replicas_keep_their_sessions_and_a_dead_one_is_passed_over(serve, app, request):
    ports = [free_port() for _ in range(3)]  # nothing listens on the last
    urls = [f"http://127.0.0.1:{port}/mcp" for port in ports]
    sidecar = serve(app, NEVER_SOLVED, mcp={"desk": {"replicas": urls}})
    for number, port in enumerate(ports[:2], 1):
        url = sidecar.gate_url.replace(app.role, f"desk.{number}", 1)
        arguments = [*command("desk"), *map(str, [port, free_port(), free_port()])]
        process = subprocess.Popen(arguments, env={**os.environ, "DATABASE_URL": url})
        request.addfinalizer(process.wait)
        request.addfinalizer(process.kill)
    eventually(lambda: all(map(listens, ports[:2])), 90)

    def side_by_side(clients, status):
        """The first run's write waits for a lock until the second's is done."""
        runs = [sidecar.open(), sidecar.open()]
        with ThreadPoolExecutor() as threads, psycopg.connect(app.owner_url) as holder:
            holder.execute("select from tickets where id = 1 for update")
            first = threads.submit(clients[0].call, "set_status", runs[0], id=1, status=status)
            eventually(lambda: sidecar.metric("statewatch_busy_workers") == 1)
            clients[1].call("set_status", runs[1], id=2, status=status)
            assert not first.done()
        return [ended(sidecar, run) for run in runs]

    in_sessions = [Mcp(sidecar, "desk"), Mcp(sidecar, "desk")]
    assert side_by_side(in_sessions[::-1], "a") == [("pass", [1]), ("pass", [2])]
    modern = Mcp(sidecar, "desk", modern=True)
    assert side_by_side([modern, modern], "b") == [("pass", [1]), ("pass", [2])]
    results = [modern.call("send_email", sidecar.open(), to="me") for _ in range(6)]
    assert ["cannot be reached" in text(result) for result in results].count(True) == 1
