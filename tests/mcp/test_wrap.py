"""`statewatch wrap`, driven as a desktop client drives it."""

import json
import os
import subprocess
import sys

import pytest

from tests.mcp.support import HANDSHAKE, NEVER_SOLVED, command, installed, text, wrap_command
from tests.support.sidecar import eventually, statewatch

pytestmark = pytest.mark.usefixtures("fresh_tickets")

OWES_A_HOLD = """
version: 1
name: hold
expect: [{name: on-hold, table: tickets, op: update, values: {status: hold}}]
"""


class Wrapped:
    def __init__(self, arguments, log):
        self.id, self.log = 0, log
        with log.open("wb") as stderr:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
            self.process = subprocess.Popen(arguments, text=True, **pipes)
        assert "result" in self.ask("initialize", HANDSHAKE)
        self.send(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}))

    def send(self, line):
        print(line, file=self.process.stdin, flush=True)

    def read(self):
        line = self.process.stdout.readline()
        assert line, self.log.read_text()
        return json.loads(line)

    def exchange(self, method, params):
        self.id += 1
        self.send(json.dumps({"method": method, "params": params, "jsonrpc": "2.0", "id": self.id}))
        return self.read()

    def ask(self, method, params):
        answer = self.exchange(method, params)
        assert answer["id"] == self.id
        return answer

    def call(self, tool, **arguments):
        return self.ask("tools/call", {"name": tool, "arguments": arguments})["result"]

    def close(self):
        assert self.process.communicate(timeout=60)[0] == ""
        assert "Traceback" not in self.log.read_text(), self.log.read_text()
        return self.process.returncode


@pytest.fixture
def wrap(app, tmp_path):
    started = []

    def start(policy, *program, flags=()):
        arguments = wrap_command(app, tmp_path, policy, *program, flags=flags)
        started.append(Wrapped(arguments, tmp_path / "wrap.log"))
        return started[-1]

    yield start
    for wrapped in started:
        wrapped.process.kill()


def runs_of(app, workflow):
    listed = json.loads(statewatch("runs", "list", "--json", "--ledger", app.ledger_url).stdout)
    return [run for run in listed if run["workflow"] == workflow]


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize("goodbye", ["stdin", "sigterm"])
@pytest.mark.long
def test_the_process_is_one_run_that_ends_idle(app, wrap, goodbye):
    wrapped = wrap(OWES_A_HOLD, *command("unruly"), flags=["--workflow", goodbye])
    wrapped.call("late", seconds=0, sql="update tickets set status = 'solved' where id = 1")
    pid = json.loads(text(wrapped.call("inspect")))["pid"]
    if goodbye == "sigterm":
        wrapped.process.terminate()
        wrapped.process.wait(60)
    assert wrapped.close() == 0
    (run,) = runs_of(app, goodbye)
    assert (run["ending"], run["verdict"], run["silent"]) == ("idle", "fail", True)
    assert not is_alive(pid)


def test_a_server_gets_the_gate_as_an_argument_and_its_task_is_overruled(wrap, go):
    wrapped = wrap(NEVER_SOLVED, *command("jobs"), "{database_url}")
    arguments = {"sql": "update tickets set status = 'solved'", "after": str(go)}
    handle = wrapped.ask("tools/call", {"name": "work", "arguments": arguments, "task": {}})
    assert handle["result"]["task"]["status"] == "working"
    go.touch()
    notice = wrapped.read()["params"]
    assert notice["status"] == "failed" and "never-solved" in notice["statusMessage"]
    assert wrapped.close() == 0


@pytest.mark.long
def test_a_call_after_a_quiet_time_begins_a_new_run(app, wrap, tmp_path):
    (tmp_path / "config.yaml").write_text("limits: {idle_seconds: 0.3}")
    flags = ["--workflow", "quiet", "--config", tmp_path / "config.yaml"]
    wrapped = wrap(OWES_A_HOLD, *command("unruly"), flags=flags)
    wrapped.call("say", text="one")
    eventually(lambda: any(run["ending"] for run in runs_of(app, "quiet")))
    wrapped.call("late", seconds=0, sql="update tickets set status = 'hold' where id = 1")
    wrapped.close()
    assert sorted(run["verdict"] for run in runs_of(app, "quiet")) == ["fail", "pass"]


@pytest.mark.long
def test_noise_large_lines_bad_lines_and_a_death_cost_one_call_each(wrap):
    wrapped = wrap(NEVER_SOLVED, *command("unruly"))
    assert text(wrapped.call("noisy")) == "heard"
    assert len(text(wrapped.call("echo", padding="x" * 5_000_000))) > 5_000_000
    too_large = wrapped.ask("tools/call", {"name": "echo", "arguments": {"x": "x" * (16 << 20)}})
    assert "limits.mcp_message_bytes" in too_large["error"]["message"]
    assert "limits.mcp_message_bytes" in text(wrapped.call("big", size=16 << 20))
    question = wrapped.exchange("tools/call", {"name": "ask"})
    wrapped.send(json.dumps({"jsonrpc": "2.0", "id": question["id"], "result": "x" * (16 << 20)}))
    assert "limits.mcp_message_bytes" in text(wrapped.read()["result"])
    wrapped.send("not JSON")
    assert wrapped.read()["error"]["code"] == -32700
    assert "exited with status 7" in text(wrapped.call("die"))
    assert text(wrapped.call("say", text="back")) == "back"
    assert wrapped.close() == 0


def test_requests_from_a_file_are_all_answered(app, tmp_path):
    requests = [
        {"id": 1, "method": "initialize", "params": HANDSHAKE},
        {"method": "notifications/initialized"},
        {"id": "two", "method": "tools/call", "params": {"name": "inspect"}},
    ]
    source = tmp_path / "requests"
    source.write_text("\r\n".join(json.dumps({"jsonrpc": "2.0", **one}) for one in requests))
    with source.open() as stdin:
        arguments = wrap_command(app, tmp_path, NEVER_SOLVED, *command("unruly"))
        done = subprocess.run(arguments, stdin=stdin, capture_output=True, timeout=60)
    _, inspected = map(json.loads, done.stdout.splitlines())
    heard = json.loads(text(inspected["result"]))["heard"]
    assert heard == ["initialize", "notifications/initialized", "inspect"]


@pytest.mark.long
def test_a_server_that_never_comes_up_ends_wrap_with_its_status(app, tmp_path):
    arguments = wrap_command(app, tmp_path, NEVER_SOLVED, sys.executable, "-c", "exit(5)")
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.wait(60) == 5


@pytest.mark.programs
@pytest.mark.long
def test_postgres_mcp_works_unchanged_and_its_agent_learns_of_a_block(app, wrap):
    program = installed("postgres-mcp/bin/postgres-mcp")
    wrapped = wrap(NEVER_SOLVED, program, flags=["--workflow", "sql"])
    assert "tickets" in text(wrapped.call("list_objects", schema_name="public"))

    blocked = wrapped.call("execute_sql", sql="update tickets set status = 'solved' where id = 1")
    assert blocked["isError"] and "Put the ticket on hold." in text(blocked)
    assert app.sql("select status from tickets where id = 1") == [("open",)]

    allowed = wrapped.call("execute_sql", sql="update tickets set status = 'hold' where id = 1")
    assert not allowed["isError"]
    assert "hold" in text(wrapped.call("execute_sql", sql="select * from tickets where id = 1"))
    assert wrapped.close() == 0
    assert [run["verdict"] for run in runs_of(app, "sql")] == ["pass"]
    assert runs_of(app, "unattributed") == []
