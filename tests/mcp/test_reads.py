"""Resources and prompts, whose SQL belongs to a run as a tool's does."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mcp.support import NEVER_SOLVED, Mcp, command
from tests.support.sidecar import eventually

pytestmark = pytest.mark.usefixtures("fresh_tickets")
ONLY_SET_STATUS = "{version: 1, name: narrow, mode: enforce, tools: [set_status, run_sql]}"


@pytest.fixture(scope="module")
def sidecar(serve_module, app):
    servers = {"desk": {"command": command("desk")}}
    return serve_module(app, NEVER_SOLVED, ONLY_SET_STATUS, mcp=servers)


@pytest.fixture
def desk(sidecar):
    return Mcp(sidecar, "desk")


def read(desk, uri, run=None):
    answer = desk.ask(desk.message("resources/read", {"uri": uri}, run and {"statewatch/run": run}))
    return (
        answer["error"]["message"] if "error" in answer else answer["result"]["contents"][0]["text"]
    )


def test_they_see_the_writes_of_their_own_held_run_and_are_no_calls(sidecar, desk):
    run, other = sidecar.open(rehearse=True), sidecar.open()
    desk.call("set_status", run, id=1, status="hold")
    seen = [read(desk, "desk://tickets/1", reader) for reader in (run, other, None)]
    assert seen == ["hold", "open", "open"]
    params = {"name": "about", "arguments": {"id": "1"}}
    prompt = desk.ask(desk.message("prompts/get", params, {"statewatch/run": run}))["result"]
    assert prompt["messages"][0]["content"]["text"] == "hold"
    judged = sidecar.finish(run)
    assert (judged["verdict"], len(judged["calls"])) == ("pass", 1)


def test_what_one_writes_is_its_runs_and_a_refusal_is_its_answer(sidecar, app, desk):
    run = sidecar.open(rehearse=True)
    assert read(desk, "desk://mark/1/hold", run) == "marked"
    assert "never-solved" in read(desk, "desk://mark/2/solved", run)
    judged = sidecar.finish(run)
    assert (len(judged["changes"]), judged["calls"]) == (1, [])
    assert "rehearsal" in read(desk, "desk://mark/1/hold", run)
    assert app.sql("select distinct status from tickets") == [("open",)]


def test_one_that_names_no_run_waits_for_the_turn(sidecar, app, desk):
    run = sidecar.open()
    with ThreadPoolExecutor() as pool:
        pool.submit(desk.call, "run_sql", run, statements=[], pause=0.5)
        eventually(lambda: sidecar.get(run)["calls"])
        assert read(desk, "desk://mark/3/hold") == "marked"
    assert sidecar.finish(run)["changes"] == []
    assert app.sql("select status from tickets where id = 3") == [("hold",)]


def test_listing_begins_no_run(sidecar, desk):
    assert "result" in desk.ask(desk.message("resources/list", meta={"statewatch/run": "later"}))
    assert sidecar.open(id="later") == "later"
