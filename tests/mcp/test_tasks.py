"""Calls that become tasks, in revision 2025-11-25 and in the extension of 2026-07-28."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from statewatch.database.cluster import free_port
from tests.mcp.conftest import listens
from tests.mcp.support import (
    INSTALLED,
    NEVER_SOLVED,
    PEERS,
    Mcp,
    command,
    installed,
    messages,
    text,
    verdict_now,
)
from tests.support.sidecar import eventually

pytestmark = pytest.mark.usefixtures("fresh_tickets")

JOBS = {"command": [*command("jobs"), "{database_url}"]}
PROBED = {
    **JOBS,
    "uses_database": False,
    "tables": {"texts": {"key": "id", "columns": {"id": "int", "text": "text"}}},
    "probes": [{"tool": "work", "table": "texts", "read": "get_value"}],
}
HOLD, SOLVE = (f"update tickets set status = '{to}' where id = 1" for to in ("hold", "solved"))
BRIEF = {"grace_seconds": 0.1, "late_seconds": 0.01}


class Jobs(Mcp):
    def begin(self, run, **arguments):
        message = self.calling("work", run, **arguments)
        if not self.modern:
            message["params"]["task"] = {}
        result = self.ask(message)["result"]
        return result.get("task", result)["taskId"]

    def about(self, method, task):
        return self.ask(self.message(method, {"taskId": task}))["result"]

    def end_of(self, task):
        """The last state and the result."""
        eventually(lambda: self.about("tasks/get", task)["status"] != "working")
        state = self.about("tasks/get", task)
        return state, state.get("result") if self.modern else self.about("tasks/result", task)


@pytest.fixture(scope="module")
def sidecar(serve_module, app):
    servers = {"jobs": JOBS, "probed": PROBED, "cancelled": JOBS}
    return serve_module(app, NEVER_SOLVED, mcp=servers, limits={"grace_seconds": 0.1})


@pytest.fixture(params=[False, True], ids=["2025", "extension"])
def jobs(sidecar, request):
    return Jobs(sidecar, "jobs", modern=request.param)


def status(app):
    return app.sql("select status from tickets where id = 1")[0][0]


def outcome(sidecar, run):
    return eventually(lambda: sidecar.get(run)["calls"][0]["outcome"])


def test_the_call_keeps_its_turn_until_the_task_ends_though_nobody_polls(sidecar, jobs, go):
    first, second = sidecar.open(), sidecar.open()
    jobs.begin(first, sql=HOLD, after=str(go))
    with ThreadPoolExecutor() as pool:
        other = pool.submit(jobs.call, "get_value", second)
        eventually(lambda: sidecar.get(second)["calls"])
        assert sidecar.get(first)["calls"][0]["outcome"] is None and not other.done()
        go.touch()
    assert outcome(sidecar, first) == "ok"
    assert [len(sidecar.finish(run)["changes"]) for run in (first, second)] == [1, 0]


def test_a_refused_commit_overrules_the_tasks_success(sidecar, app, jobs):
    run = sidecar.open()
    state, result = jobs.end_of(jobs.begin(run, sql=SOLVE))
    assert state["status"] == ("completed" if jobs.modern else "failed")
    assert result["isError"] and "never-solved" in text(result) == state["statusMessage"]
    assert sidecar.finish(run)["calls"][0]["outcome"] == "blocked" and status(app) == "open"


def test_lists_notices_and_other_sessions_are_overruled_too(sidecar, go):
    jobs = Jobs(sidecar, "jobs")
    with sidecar.http.stream("GET", jobs.path, headers=jobs.headers) as stream:
        task = jobs.begin(sidecar.open(), sql=SOLVE, after=str(go))
        go.touch()
        notice = next(messages(stream))["params"]
    listed = jobs.ask(jobs.message("tasks/list"))["result"]["tasks"][-1]
    for state in (notice, listed, Jobs(sidecar, "jobs").about("tasks/get", task)):
        assert (state["taskId"], state["status"]) == (task, "failed")
        assert "never-solved" in state["statusMessage"]


def test_a_task_that_fails_is_a_failed_call(sidecar, jobs):
    run = sidecar.open()
    assert jobs.end_of(jobs.begin(run, fails=True))[0]["status"] == "failed"
    (call,) = sidecar.finish(run)["calls"]
    assert (call["is_error"], call["error"]) == (True, "broke")


def test_a_cancelled_task_is_a_failed_call_that_may_still_write(sidecar, jobs, go):
    jobs, run = Jobs(sidecar, "cancelled", modern=jobs.modern), sidecar.open()
    assert jobs.about("tasks/cancel", jobs.begin(run, after=str(go)))["status"] == "cancelled"
    assert sidecar.get(run)["calls"][0]["error"] == "its task was cancelled"
    assert verdict_now(sidecar, run) == "error"
    jobs.post(jobs.calling("work", run, dies=True))
    eventually(lambda: verdict_now(sidecar, run) == "pass")


def test_a_rehearsed_task_commits_nothing(sidecar, app, jobs):
    run = sidecar.open(rehearse=True)
    jobs.end_of(jobs.begin(run, sql=HOLD))
    judged = sidecar.finish(run)
    assert (len(judged["changes"]), judged["calls"][0]["outcome"]) == (1, "ok")
    assert status(app) == "open"


def test_a_run_that_ends_first_cuts_the_call_short(sidecar, app, jobs, go):
    run = sidecar.open(rehearse=True)
    task = jobs.begin(run, sql=HOLD, after=str(go))
    assert sidecar.finish(run)["calls"][0]["error"] == "the run ended before this call did"
    go.touch()
    assert jobs.end_of(task)[1]["isError"] and status(app) == "open"


@pytest.mark.parametrize("modern", [False, True])
def test_probes_read_after_the_task_and_before_the_client_learns_of_its_end(sidecar, go, modern):
    jobs, run = Jobs(sidecar, "probed", modern=modern), sidecar.open()
    task = jobs.begin(run, text=f"by {run}", after=str(go))
    go.touch()
    assert text(jobs.end_of(task)[1]) == "done"
    (change,) = sidecar.finish(run)["changes"]
    assert change["after"]["text"] == f"by {run}"


def test_a_task_outlasts_its_session(sidecar, go):
    jobs, run = Jobs(sidecar, "jobs"), sidecar.open()
    jobs.begin(run, sql=HOLD, after=str(go))
    assert sidecar.http.delete(jobs.path, headers=jobs.headers).status_code == 200
    go.touch()
    assert outcome(sidecar, run) == "ok"
    eventually(lambda: jobs.post(jobs.message("tasks/list")).status_code == 404)


def test_a_task_that_died_with_its_server(sidecar, go):
    jobs, run = Jobs(sidecar, "jobs"), sidecar.open()
    task = jobs.begin(run, dies=True, after=str(go))
    go.touch()
    assert outcome(sidecar, run) == "transient"
    assert "no longer knows" in text(jobs.about("tasks/result", task))


def test_a_task_is_bounded_by_call_seconds_and_a_refused_call_is_a_failed_task(app, serve, go):
    policy = "{version: 1, name: one, workflows: [idle], mode: enforce, tools: [get_value]}"
    limits = {"call_seconds": 1.5, **BRIEF}
    sidecar = serve(app, policy, mcp={"jobs": JOBS}, limits=limits, workflows=["support"])
    jobs, run = Jobs(sidecar, "jobs"), sidecar.open()
    task = jobs.begin(run, after=str(go))
    assert "limits.call_seconds" in text(jobs.about("tasks/result", task))
    assert sidecar.finish(run)["calls"][0]["outcome"] == "transient"

    state, result = jobs.end_of(jobs.begin(sidecar.open("idle")))
    assert state["status"] == "failed" and result["isError"]


@pytest.mark.programs
def test_the_typescript_sdk_with_the_extension(sidecar):
    said = subprocess.check_output(
        [installed("node/node"), "--input-type=module", "-", f"{sidecar.url}/mcp/jobs", SOLVE],
        input=(PEERS / "typescript_tasks.mjs").read_text(),
        cwd=INSTALLED / "node",
        text=True,
    )
    assert json.loads(said)["isError"] and "never-solved" in said


@pytest.mark.programs
@pytest.mark.long
def test_the_python_sdk_on_both_sides(app, serve):
    port, script = free_port(), [installed("postgres-mcp/bin/python"), PEERS / "sdk1_tasks.py"]
    sidecar = serve(app, NEVER_SOLVED, mcp={"jobs": {"url": f"http://127.0.0.1:{port}/mcp"}})
    environment = {**os.environ, "DATABASE_URL": sidecar.gate_url}
    with subprocess.Popen([*script, str(port)], env=environment) as server:
        try:
            eventually(lambda: listens(port), 90)
            run = sidecar.open()
            client = [*script, f"{sidecar.url}/mcp/jobs", run, SOLVE, "select 1/0", HOLD]
            blocked, failed = json.loads(subprocess.check_output(client))
            eventually(lambda: sidecar.get(run)["calls"][2]["outcome"])
        finally:
            server.kill()
    assert blocked[:2] == ["failed", True] and "never-solved" in blocked[2]
    assert failed[0] == "failed"
    judged = sidecar.finish(run)
    assert [call["outcome"] for call in judged["calls"]] == ["blocked", "invalid_arguments", "ok"]
    assert len(judged["changes"]) == 1
