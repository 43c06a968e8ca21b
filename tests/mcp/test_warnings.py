"""A tool server whose SQL never reaches the gate."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.mcp.support import NEVER_SOLVED, Mcp, command
from tests.support.sidecar import eventually, statewatch

WRITE = "update tickets set status = 'hold'"


@pytest.fixture(scope="module")
def sidecar(serve_module, app):
    direct = [*command("jobs"), app.agent_url]
    servers = {
        "direct": {"command": direct},
        "gated": {"command": [*command("jobs"), "{database_url}"]},
        "outside": {"command": direct, "uses_database": False},
    }
    return serve_module(app, NEVER_SOLVED, mcp=servers)


def counted(sidecar, server):
    return sidecar.metric("statewatch_warnings_total", server=server, kind="gate_unused")


def test_a_server_with_a_url_of_its_own_is_reported_everywhere(sidecar, app):
    direct, run = Mcp(sidecar, "direct"), sidecar.open()
    direct.call("work", run, sql=WRITE)
    direct.call("work", run, sql=WRITE)
    judged = sidecar.finish(run)
    (warning,) = judged["warnings"]
    assert (warning["kind"], warning["server"], judged["changes"]) == ("gate_unused", "direct", [])
    assert counted(sidecar, "direct") == 1
    show = ["runs", "show", run, "--ledger", app.ledger_url]
    assert warning["message"] in statewatch(*show).stdout
    assert json.loads(statewatch(*show, "--json").stdout)["warnings"] == [warning]


def test_a_server_that_is_seen_at_the_gate_or_has_no_database_is_not(sidecar):
    gated, earlier, run = Mcp(sidecar, "gated"), sidecar.open(), sidecar.open()
    gated.call("work", earlier)
    assert sidecar.get(earlier)["warnings"]
    gated.call("work", run, sql="select 1")
    gated.call("work", run)
    Mcp(sidecar, "outside").call("work", run)
    assert sidecar.finish(earlier)["warnings"] == sidecar.finish(run)["warnings"] == []
    assert counted(sidecar, "gated") == 0


def test_another_servers_sql_does_not_vouch_for_it(sidecar):
    run = sidecar.open()
    Mcp(sidecar, "gated").call("work", run, sql="select 1")
    Mcp(sidecar, "direct").call("work", run, sql=WRITE)
    assert [warning["server"] for warning in sidecar.finish(run)["warnings"]] == ["direct"]


def test_a_call_that_fails_may_have_written_first(sidecar):
    run = sidecar.open()
    assert Mcp(sidecar, "direct").call("work", run, sql=WRITE, fails=True)["isError"]
    assert [warning["kind"] for warning in sidecar.finish(run)["warnings"]] == ["gate_unused"]


def test_a_parallel_calls_sql_does_not_vouch_for_a_server_that_was_found_out(sidecar, tmp_path):
    direct, gated, go = Mcp(sidecar, "direct"), Mcp(sidecar, "gated"), tmp_path / "go"
    earlier, run = sidecar.open(), sidecar.open()
    direct.call("work", earlier, sql=WRITE)
    sidecar.finish(earlier)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(direct.call, "work", run, sql=WRITE, after=str(go))
        eventually(Path(f"{go}.begun").exists)
        gated.call("work", run, sql="select 1")
        go.touch()
        waiting.result()
    assert [warning["server"] for warning in sidecar.finish(run)["warnings"]] == ["direct"]
