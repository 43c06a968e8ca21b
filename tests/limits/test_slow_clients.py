"""Clients that say nothing, send a byte at a time or never read hold up nobody else."""

import json
import select
import socket
from contextlib import ExitStack, suppress

import pytest

from tests.limits.notes import EACH, SCHEMA, write
from tests.mcp.support import Mcp, command, text
from tests.support.sidecar import eventually

STARTUP = b"\0\0\0\x14\0\3\0\0user\0agent\0\0"
# For each listener: how a request begins that could go on for long, and its last words.
LISTENERS = {
    "pg_port": (b"\0\0\x20\0\0\3\0\0", b"limits.login_seconds"),
    "http_port": (b"POST /v1/runs HTTP/1.1\r\nFiller: ", b"limits.login_seconds"),
    "metrics_port": (b"GET /metrics HTTP/1.1\r\nFiller: ", b""),
}


@pytest.fixture(scope="module")
def sidecar(make_module_app, serve_capped):
    tools = {"tools": {"command": command("unruly")}}
    return serve_capped(make_module_app(SCHEMA), EACH, mcp=tools, limits={"login_seconds": 1.5})


def connect(sidecar, listener):
    return socket.create_connection(("127.0.0.1", getattr(sidecar, listener)), timeout=30)


def last_words(connection):
    words = b""
    with suppress(ConnectionResetError):
        while more := connection.recv(1 << 16):
            words += more
    return words


def assert_it_serves(sidecar):
    run = sidecar.open()
    write(sidecar, run)
    assert text(Mcp(sidecar, "tools").call("say", run, text="here")) == "here"
    assert sidecar.finish(run)["verdict"] == "pass"
    assert sidecar.http.get(f"{sidecar.metrics_url}/readyz").status_code == 200


def test_silent_clients_are_cut_off_and_use_no_backend(sidecar):
    with ExitStack() as stack:
        silent = [
            (stack.enter_context(connect(sidecar, listener)), expected)
            for listener, (_, expected) in LISTENERS.items()
            for _ in range(210)  # more than PostgreSQL has connections
        ]
        assert_it_serves(sidecar)
        for connection, expected in silent:
            assert expected in last_words(connection)


@pytest.mark.parametrize("listener", LISTENERS)
def test_a_byte_at_a_time_does_not_put_the_deadline_off(sidecar, listener):
    beginning, expected = LISTENERS[listener]
    with connect(sidecar, listener) as slow:
        slow.sendall(beginning)
        for _ in range(100):
            if select.select([slow], [], [], 0.2)[0]:
                break
            slow.sendall(b"x")
        else:
            pytest.fail("it was never cut off")
        assert expected in last_words(slow)


def test_a_sql_client_may_be_silent_once_it_has_logged_in(sidecar):
    with sidecar.connect() as pooled, connect(sidecar, "pg_port") as later:
        last_words(later)
        assert pooled.execute("select 1").fetchone() == (1,)


@pytest.mark.long
def test_a_result_that_nobody_reads_waits_in_postgresql(sidecar):
    query = b"select repeat('x', 1 << 20) from generate_series(1, 2000)\0"
    backends = "select wait_event from pg_stat_activity where query like 'select repeat%'"
    with connect(sidecar, "pg_port") as deaf, sidecar.connect() as watcher:
        deaf.sendall(STARTUP + b"Q" + (len(query) + 4).to_bytes(4) + query)
        samples = []

        def is_stuck():
            samples.append(watcher.execute(backends).fetchall())
            return samples[-10:] == [[("ClientWrite",)]] * 10

        eventually(is_stuck)
        assert_it_serves(sidecar)
        deaf.close()
        eventually(lambda: not watcher.execute(backends).fetchall())


def test_a_sql_client_that_stops_in_mid_message_and_leaves_keeps_no_lock(sidecar):
    query = b"begin; insert into notes values (0)\0"
    with connect(sidecar, "pg_port") as stuck:
        stuck.sendall(STARTUP + b"Q" + (len(query) + 4).to_bytes(4) + query + b"Q\0\0\1\0comm")
        heard = b""
        while b"INSERT 0 1" not in heard:
            heard += stuck.recv(1 << 16) or pytest.fail(f"it hung up after {heard}")
        assert_it_serves(sidecar)
    sidecar.app.sql("set lock_timeout = '20s'; insert into notes values (0)")


def test_an_answer_that_nobody_reads_does_not_keep_the_turn(sidecar):
    client, run = Mcp(sidecar, "tools"), sidecar.open()
    body = json.dumps(client.calling("big", run, size=15 << 20))
    headers = {**client.headers, "host": "localhost", "content-length": len(body)}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with connect(sidecar, "http_port") as deaf:
        deaf.sendall(f"POST /mcp/tools HTTP/1.1\r\n{head}\r\n{body}".encode())
        eventually(lambda: [call["outcome"] for call in sidecar.get(run)["calls"]] == ["ok"])
        assert_it_serves(sidecar)
