"""Tool calls through the relay when changes come from the WAL."""

import pytest

from tests.instrument.support import instrumented
from tests.mcp.support import Mcp, command
from tests.support.sidecar import eventually
from tests.wal.shop import SCHEMA, cancel, cancelled, changed

pytestmark = pytest.mark.long

SMALL = """
name: small
require:
  - {name: small, table: refunds, check: new.amount < 100}
"""


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


@pytest.fixture(scope="module")
def sidecar(app, serve_module):
    desk = {"command": command("desk"), "env": {"DATABASE_URL": app.owner_url}}
    return serve_module(
        app,
        SMALL,
        mcp={"desk": desk, "tagging": desk | {"command": instrumented(*command("desk"))}},
    )


def test_a_tool_server_needs_no_gate(sidecar):
    run = sidecar.open(expect=cancelled(10))
    assert not Mcp(sidecar, "desk").call("run_sql", run, statements=[cancel(10)]).get("isError")
    ended = sidecar.finish(run)
    assert (ended["verdict"], ended["warnings"]) == ("pass", [])
    assert changed(ended) == [("orders", "update", 10, "scope")]
    assert [made["call"] for made in ended["decisions"]] == ["c-1"]


def test_a_call_that_names_no_run_is_judged_by_its_tag_or_else_leaves_no_trace(sidecar):
    Mcp(sidecar, "desk").call("run_sql", statements=[cancel(11)])
    eventually(lambda: not sidecar.metric("statewatch_open_runs"))
    assert not sidecar.metric("statewatch_runs_total", workflow="default")
    Mcp(sidecar, "tagging").call("run_sql", statements=["insert into refunds values (1, 11, 500)"])
    eventually(lambda: sidecar.metric("statewatch_runs_total", workflow="default", verdict="fail"))
