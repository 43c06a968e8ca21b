"""What proves that a server has stopped work on a cancelled call. Until then no run passes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mcp.support import NEVER_SOLVED, Mcp, command, messages, verdict_now
from tests.support.sidecar import eventually

DEAF = {"command": [*command("jobs"), "{database_url}"]}
HASTY = {"command": [*DEAF["command"], "--answers-cancellations"]}


@pytest.fixture(scope="module")
def sidecar(serve_module, app):
    servers = {
        "deaf": DEAF,
        "hasty": HASTY,
        "spared": {**HASTY, "cancel_delay_seconds": "1m"},
        "reading": {**HASTY, "read_only": "work"},
    }
    return serve_module(app, NEVER_SOLVED, mcp=servers, limits={"grace_seconds": 0.2})


def cancel_work(client, run, go):
    """What the client gets by the end of the grace period."""
    calling = client.calling("work", run, after=str(go))
    with ThreadPoolExecutor() as pool:
        response = pool.submit(client.post, calling)
        eventually(go.with_suffix(".begun").exists)
        client.notify("notifications/cancelled", requestId=calling["id"])
    return list(messages(response.result()))


@pytest.mark.parametrize("server", ["deaf", "spared"])
def test_a_result_after_the_grace_period_does(sidecar, go, server):
    run = sidecar.open()
    assert cancel_work(Mcp(sidecar, server), run, go) == []
    assert verdict_now(sidecar, run) == "error"
    go.touch()
    eventually(lambda: verdict_now(sidecar, run) == "pass")


def test_the_answer_to_the_cancellation_does_not_but_the_servers_exit_does(sidecar, go):
    hasty, run = Mcp(sidecar, "hasty"), sidecar.open()
    (answer,) = cancel_work(hasty, run, go)
    assert answer["error"]["message"] == "Request cancelled"
    hasty.call("get_value", sidecar.open())  # waits for the turn, and so for the grace period
    assert verdict_now(sidecar, run) == "error"
    hasty.call("work", dies=True)
    eventually(lambda: verdict_now(sidecar, run) == "pass")


def test_a_tool_that_only_reads_needs_no_proof(sidecar, go):
    run = sidecar.open()
    cancel_work(Mcp(sidecar, "reading"), run, go)
    eventually(lambda: verdict_now(sidecar, run) == "pass")
