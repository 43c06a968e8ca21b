"""Time limits, shortened. Within each, work goes through; past it, the refusal names it."""

import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.limits.notes import (
    EACH,
    SCHEMA,
    SLOW,
    WHOLE,
    ended,
    finish_call,
    refused,
    saved,
    start_call,
    write,
)
from tests.mcp.support import Mcp, command, text
from tests.support.sidecar import eventually

LIMITS = {"judge_seconds": 2, "turn_seconds": 2, "held_wait_seconds": 0.5, "held_seconds": 5}
CALL_LIMITS = {"call_seconds": 2, "grace_seconds": 1, "idle_seconds": 1}


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(SCHEMA)


@pytest.fixture(scope="module")
def sidecar(app, serve_capped):
    tools = {"tools": {"command": command("unruly")}}
    limits = {**LIMITS, "held_transactions": 1}
    return serve_capped(app, EACH, WHOLE, SLOW, mcp=tools, limits=limits)


@pytest.fixture(scope="module")
def hasty(app, serve_capped):
    tools = {"tools": {"command": command("unruly"), "workflow": "support"}}
    return serve_capped(app, EACH, mcp=tools, limits=CALL_LIMITS)


def test_judge_seconds(sidecar):
    run = sidecar.open("slow")
    write(sidecar, run, "0.2")
    assert "limits.judge_seconds" in refused(write, sidecar, run, "600")
    assert saved(sidecar, run) == 1
    assert [d["decision"] for d in sidecar.finish(run)["decisions"]] == ["allowed", "error"]


def test_turn_seconds(sidecar):
    client, first, second = Mcp(sidecar, "tools"), sidecar.open(), sidecar.open()
    call = start_call(sidecar, first)
    result = client.call("say", second, text="mine")
    assert result["isError"] and "limits.turn_seconds" in text(result)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(client.call, "say", second, text="mine")
        eventually(lambda: len(sidecar.get(second)["calls"]) == 2)
        assert not waiting.done()
        finish_call(sidecar, first, call)
        assert text(waiting.result()) == "mine"
    assert [call["outcome"] for call in sidecar.finish(second)["calls"]] == ["transient", "ok"]


def test_held_wait_seconds(sidecar):
    held, other = sidecar.open("whole"), sidecar.open()
    write(sidecar, held)
    same_key = refused(write, sidecar, other, error=psycopg.errors.LockNotAvailable)
    assert "limits.held_wait_seconds" in same_key
    with sidecar.connect(held, autocommit=False) as keeps_the_turn:
        keeps_the_turn.execute("update notes set text = 'busy' where run = %s", [held])
        no_turn = refused(write, sidecar, held, error=psycopg.errors.LockNotAvailable)
        assert "limits.held_wait_seconds" in no_turn
    sidecar.finish(held, "error")
    write(sidecar, other)
    assert (saved(sidecar, held), saved(sidecar, other)) == (0, 1)


@pytest.mark.long
def test_held_seconds(sidecar):
    slow = sidecar.open("whole")
    write(sidecar, slow)
    eventually(lambda: sidecar.metric("statewatch_held_transactions") == 0)

    quick = sidecar.open("whole")  # it gets the one slot, and the key that `slow` had locked
    write(sidecar, quick)
    assert sidecar.finish(quick)["committed"]

    assert "limits.held_seconds" in refused(write, sidecar, slow, error=psycopg.OperationalError)
    judged = sidecar.finish(slow)
    assert (judged["verdict"], judged["committed"]) == ("error", False)
    assert "limits.held_seconds" in judged["errors"][0]["message"]
    assert (saved(sidecar, slow), saved(sidecar, quick)) == (0, 1)


def test_call_seconds_and_grace_seconds(hasty):
    client = Mcp(hasty, "tools")
    began = time.monotonic()
    result = client.call("ignore", "unanswered")
    assert result["isError"] and "limits.call_seconds" in text(result)
    assert time.monotonic() - began >= 2
    assert text(client.call("say", "next", text="in time")) == "in time"
    assert time.monotonic() - began >= 2 + 0.9  # the turn passed only after the grace period


def test_a_call_that_the_api_never_finishes_keeps_its_run_open_until_call_seconds(hasty):
    run = hasty.open()
    start_call(hasty, run)
    judged = ended(hasty, run)
    [call] = judged["calls"]
    assert (judged["ending"], call["outcome"]) == ("abandoned", "transient")
    assert "limits.call_seconds" in call["error"]


def test_idle_seconds(hasty):
    began = time.monotonic()
    opened = hasty.open()
    Mcp(hasty, "tools").call("say", "implicit", text="done")
    judged = ended(hasty, opened)
    assert time.monotonic() - began >= 1
    assert (judged["ending"], judged["verdict"], judged["silent"]) == ("abandoned", "fail", False)
    judged = ended(hasty, "implicit")
    assert (judged["ending"], judged["verdict"], judged["silent"]) == ("idle", "fail", True)
    assert "was abandoned" in refused(write, hasty, opened, "rude")
