"""An unchanged MCP server, behind the relay and the gate."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from statewatch.database.cluster import free_port
from tests.instrument.support import (
    NOTES,
    PROGRAMS,
    instrumented,
    listening,
    notes_now,
    notes_of,
)
from tests.mcp.support import Mcp, installed, text
from tests.support.sidecar import eventually
from tests.wal.support import WatchedApplication

pytestmark = pytest.mark.usefixtures("no_notes")
POLICY = """
version: 1
name: polite
mode: enforce
require:
  - {name: no-shouting, table: notes, check: "new.text not like '%!'", message: Do not shout.}
"""
TOOLS = instrumented(sys.executable, PROGRAMS / "tools.py")


@pytest.fixture(scope="module")
def serial(serve_module, app):
    """Its owner has forgotten `attribution: tagged`."""
    return serve_module(app, POLICY, mcp={"notes": {"command": TOOLS}})


@pytest.fixture(scope="module")
def serial_client(serial):
    return Mcp(serial, "notes")


@pytest.mark.parametrize(
    ("sdk", "transport"),
    [
        (2, "stdio"),
        pytest.param(2, "http", marks=pytest.mark.long),
        pytest.param(1, "stdio", marks=[pytest.mark.programs, pytest.mark.long]),
        pytest.param(1, "http", marks=pytest.mark.programs),
    ],
)
def test_calls_of_two_runs_overlap_and_share_a_prepared_statement(
    serve_module, app, sdk, transport
):
    # The environment with SDK 1 has another Python, and no statewatch.
    python = sys.executable if sdk == 2 else installed("postgres-mcp/bin/python")
    command, port = instrumented(python, PROGRAMS / "tools.py"), free_port()
    server = (
        {"command": command} if transport == "stdio" else {"url": f"http://127.0.0.1:{port}/mcp"}
    )
    sidecar = serve_module(app, POLICY, mcp={"notes": server}, attribution="tagged")
    with ExitStack() as stack:
        if transport == "http":
            stack.enter_context(
                listening([*command, str(port)], port, DATABASE_URL=sidecar.gate_url)
            )
        one, other = sidecar.open(), sidecar.open()
        # The session begins in the name of one run, and then serves others.
        client = Mcp(sidecar, "notes", headers={"statewatch-run": one})
        del client.headers["statewatch-run"]
        threads = stack.enter_context(ThreadPoolExecutor())

        def together(ending):
            texts = {one: f"one {ending}", other: "other" + ending.strip("!")}
            calls = threads.map(
                lambda run: client.call("note_together", run, text=texts[run]), texts
            )
            return [text(result) for result in calls]

        assert together("a") == ["noted", "noted"]
        refused, noted = together("b!")
        assert "Do not shout." in refused and noted == "noted"
        client.call("note", one, text="one c")
        assert text(client.call("note", text="of no run")) == "noted"
        client.call("note", other, text="otherc")
    assert notes_of(sidecar.finish(one)) == ["one a", "one c"]
    assert notes_of(sidecar.finish(other)) == ["othera", "otherb", "otherc"]


@pytest.mark.long
def test_the_same_command_serves_capture_from_the_wal(cluster, serve):
    app = WatchedApplication(cluster, NOTES)
    server = {"command": TOOLS, "env": {"DATABASE_URL": app.owner_url}}
    sidecar = serve(app, POLICY, mcp={"notes": server})
    one, other, client = sidecar.open(), sidecar.open(), Mcp(sidecar, "notes")
    client.call("note", one, text="one!")
    client.call("note", other, text="other")
    app.sql("select note('of a person')")
    judged = [sidecar.finish(run) for run in (one, other)]
    assert [(run["verdict"], notes_of(run)) for run in judged] == [
        ("fail", ["one!"]),
        ("pass", ["other"]),
    ]
    sidecar.stop()
    app.drop()


def test_a_late_job_is_its_own_runs_in_anothers_turn(serial, serial_client):
    one, other = serial.open(), serial.open()
    serial_client.call("note_later", one, text="late", seconds=0.3)
    wait = "do 'begin while not exists (table notes) loop perform pg_sleep(0.02); end loop; end'"
    assert text(serial_client.call("sql", other, text=wait)) == "DO"
    assert (notes_now(serial, one), notes_now(serial, other)) == (["late"], [])
    assert "set `attribution: tagged`" in serial.log()


def test_the_late_job_of_a_call_that_names_no_run_is_unattributed(app, serial, serial_client):
    serial_client.call("note", text="early")  # or a warning of an unused gate would keep the call
    serial_client.call("note_later", text="late", seconds=0.2)
    eventually(lambda: len(app.sql("table notes")) == 2)
    eventually(lambda: serial.metric("statewatch_commits_total", workflow="unattributed"))


@pytest.mark.parametrize(
    "sql",
    [
        "select note('x')\n/*statewatch='',run='{other}'*/",
        "begin; set local statewatch.run = '{other}'; select note('x'); commit",
        "select 1; commit; select note('x') -- the end",
    ],
)
def test_sql_that_a_model_wrote_cannot_name_another_run(serial, serial_client, sql):
    own, other = serial.open(), serial.open()
    serial_client.call("sql", own, text=sql.format(other=other))
    assert (notes_now(serial, own), notes_now(serial, other)) == (["x"], [])


def test_a_tag_without_the_key_names_no_run_by_turn(serial):
    run = serial.open()
    with serial.connect() as connection:
        connection.execute(f"select note('x')\n/*statewatch='0123',run='{run}'*/")
    assert notes_now(serial, run) == []


def test_postgresql_never_sees_the_tag(serial, serial_client):
    run, query = serial.open(), "select current_query()"
    assert text(serial_client.call("sql", run, text=query)) == str([(query,)])
    error = text(serial_client.call("sql", run, text="select 1 +"))
    assert error == "syntax error at end of input\nLINE 1: select 1 +\n" + " " * 18 + "^"


def test_a_held_run_sees_its_own_writes(app, serial, serial_client):
    run = serial.open(rehearse=True)
    serial_client.call("note", run, text="rehearsed")
    assert text(serial_client.call("sql", run, text="select text from notes")) == "[('rehearsed',)]"
    assert notes_of(serial.finish(run)) == ["rehearsed"]
    assert app.sql("table notes") == []
