"""Starting, the emergency switch and SIGTERM, as an operator sees them."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from statewatch.database.cluster import free_port
from statewatch.demo.agent import Desk
from tests.deployment.programs import DESK, running
from tests.support.sidecar import eventually, statewatch

STRICT = """
version: 1
name: strict
mode: enforce
workflows: [support]
tools: [update_ticket]
require:
  - {name: never-solved, table: tickets, check: new.status <> 'solved'}
approve:
  - {name: any-refund, table: refunds}
"""
HELD = """
version: 1
name: held
mode: enforce
commit: per_run
workflows: [held]
allow: [{table: orders}]
"""


def ledger(app, *command):
    done = statewatch(*command, "--ledger", app.ledger_url, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.long
def test_sigterm_drains(make_app, serve, tmp_path):
    app, port = make_app(DESK), free_port()
    sidecar = serve(app, STRICT, HELD, mcp={"desk": {"url": f"http://127.0.0.1:{port}/mcp"}})
    tools = [
        sys.executable,
        "-m",
        "uvicorn",
        "--factory",
        "statewatch.demo.tool_server:application",
    ]
    with (
        running(
            tmp_path / "tools.log",
            *tools,
            f"--port={port}",
            ready=f"http://127.0.0.1:{port}/",
            env={"DATABASE_URL": sidecar.gate_url},
        ),
        ThreadPoolExecutor() as pool,
        psycopg.connect(app.owner_url) as obstacle,
    ):
        held, busy = sidecar.open("held"), sidecar.open("support")
        with sidecar.connect(held) as connection:
            connection.execute("update orders set status = 'cancelled' where id = 103")
        # A row lock keeps the call in flight for as long as the test needs.
        obstacle.execute("select from tickets where id = 11 for update")
        desk = Desk(sidecar.url, {"Statewatch-Run": busy})
        call = pool.submit(desk.call, "update_ticket", ticket_id=11, status="hold")
        eventually(
            lambda: app.sql(
                "select 1 from pg_locks where not granted and locktype = 'transactionid'"
            )
        )

        sidecar.process.terminate()
        eventually(lambda: sidecar.http.get(f"{sidecar.metrics_url}/readyz").status_code == 503)
        assert sidecar.http.get(f"{sidecar.metrics_url}/healthz").status_code == 200
        assert sidecar.metric("statewatch_held_transactions") == 1
        assert sidecar.http.post("/v1/runs", json={"workflow": "support"}).status_code == 503
        obstacle.rollback()
        assert call.result(30).row["status"] == "hold"
        assert sidecar.process.wait(30) == 0

    assert app.sql("select status from tickets where id = 11") == [("hold",)]
    assert app.sql("select status from orders where id = 103") == [("paid",)]
    # Asked first, since the commands that read the ledger seal it too.
    assert app.sql("select count(*) from statewatch.inbox") == [(0,)]
    ledger(app, "audit", "verify")
    runs = {run["id"]: run for run in json.loads(ledger(app, "runs", "list"))}
    assert (runs[held]["ending"], runs[held]["committed"]) == ("abandoned", False)
    assert (runs[busy]["verdict"], runs[busy]["calls"][0]["outcome"]) == ("pass", "ok")
    assert all(json.loads(line)["event"] for line in sidecar.log().splitlines())


def test_a_call_that_never_ends_holds_the_drain_no_longer_than_its_limit(make_app, serve):
    app = make_app(DESK)
    sidecar = serve(app, STRICT, limits={"drain_seconds": 0.2})
    run = sidecar.open()
    sidecar.post(f"/v1/runs/{run}/calls", tool="update_ticket", arguments={})
    with sidecar.connect(run) as connection:
        connection.execute("begin; update tickets set status = 'hold'")
        sidecar.process.terminate()
        assert sidecar.process.wait(15) == 0
        with pytest.raises(psycopg.OperationalError):
            connection.execute("commit")
    assert app.sql("select distinct status from tickets") == [("open",)]
    recorded = json.loads(ledger(app, "runs", "show", run))
    assert (recorded["ending"], recorded["calls"][0]["is_error"]) == ("abandoned", True)


def test_it_is_ready_before_its_tool_servers_are(make_app, serve):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        servers = {
            "absent": {"url": f"http://127.0.0.1:{free_port()}/mcp"},
            "deaf": {"url": f"http://127.0.0.1:{deaf.getsockname()[1]}/mcp"},
            "mute": {"command": [sys.executable, "-c", "import sys; sys.stdin.read()"]},
        }
        sidecar = serve(make_app(DESK), STRICT, mcp=servers)
        with sidecar.connect(sidecar.open()) as connection:
            assert connection.execute("update tickets set status = 'hold'").rowcount == 4


def test_observe_mode_refuses_nothing_and_is_on_the_record(make_app, serve):
    app = make_app(DESK)
    sidecar = serve(app, STRICT, HELD, env={"STATEWATCH_MODE": "observe"})
    run = sidecar.open()
    call = sidecar.post(f"/v1/runs/{run}/calls", tool="unlisted", arguments={})
    assert call["decision"] == "would_block"
    with sidecar.connect(run) as connection:
        connection.execute("update tickets set status = 'solved' where id = 11")
        connection.execute("insert into refunds (order_id, amount) values (101, 5)")
    assert sidecar.finish(run)["verdict"] == "fail"
    with sidecar.connect(sidecar.open("held")) as connection:
        connection.execute("delete from shipments")

    counts = "select count(*) from {}".format
    tables = ("tickets where status = 'solved'", "refunds", "shipments")
    assert [app.sql(counts(table))[0][0] for table in tables] == [1, 1, 0]
    for rule in ("tools", "never-solved", "any-refund"):
        assert sidecar.metric("statewatch_blocks_total", rule=rule, decision="would_block") == 1
    assert sidecar.metric("statewatch_blocks_total", decision="blocked") == 0
    sidecar.stop()
    [(entry,)] = app.sql("select body from statewatch.entries where kind = 'mode'")
    assert json.loads(entry)["data"] == {"mode": "observe"}
