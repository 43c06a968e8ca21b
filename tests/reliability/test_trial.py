import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.sidecar import eventually, statewatch

AGENT = Path(__file__).with_name("agent.py")
ONE_MORE = [{"table": "counters", "op": "update", "key": {"id": 1}, "values": {"n": 1}}]


@pytest.fixture(scope="module")
def sidecar(make_module_app, serve_module):
    schema = "create table counters (id int primary key, n int); insert into counters values (1, 0)"
    return serve_module(make_module_app(schema))


@pytest.fixture
def arguments(sidecar, tmp_path):
    """arguments(does, *flags) for a trial of one task. No trial may leave a trace."""

    def make(does, *flags, expect=ONE_MORE, **more):
        task = {"task": tmp_path.name, "workflow": "count", "does": does, "expect": expect, **more}
        (tmp_path / "tasks.jsonl").write_text(json.dumps(task))
        options = ["--url", sidecar.url, "--json", *map(str, flags)]
        psql = sidecar.app.cluster.programs / "psql"
        agent = [sys.executable, AGENT, psql, sidecar.gate_url, tmp_path]
        return ["trial", tmp_path / "tasks.jsonl", *options, "--", *agent]

    yield make
    assert sidecar.app.sql("select * from counters") == [(1, 0)]
    assert sidecar.metric("statewatch_open_runs") == 0


def only_group(output):
    [group] = json.loads(output)["groups"]
    return group


def has_ended(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")


@pytest.mark.long
def test_each_of_20_attempts_starts_from_the_same_rows(arguments, sidecar, tmp_path):
    flags = ("-k", 20, "--model", "m", "--out", tmp_path / "out.jsonl", "--min-pass-hat", "20=1")
    result = statewatch(*arguments(["add 1"] * 3 + ["add 2"], *flags, params={"id": 1}))
    assert result.returncode == 1, result.stderr
    assert "20/20" in result.stderr
    group = only_group(result.stdout)
    assert group["per_task"][0]["outcomes"] == [True, True, True, False] * 5
    assert group["failures"]["signatures"]["wrong_state_update"] == 5

    given = json.loads((tmp_path / "variables.json").read_text())
    assert given["STATEWATCH_RUN"] == group["per_task"][0]["run_ids"][-1]
    assert (given["STATEWATCH_TASK"], given["STATEWATCH_ATTEMPT"]) == (tmp_path.name, "20")
    assert (given["STATEWATCH_URL"], given["STATEWATCH_WORKFLOW"]) == (sidecar.url, "count")
    assert json.loads(given["STATEWATCH_PARAMS"]) == {"id": 1}
    assert "expect" not in json.loads(given["STATEWATCH_TASK_JSON"])

    from_file = statewatch("report", tmp_path / "out.jsonl", "--json")
    assert only_group(from_file.stdout)["pass_hat_k"] == group["pass_hat_k"]
    recorded = statewatch("report", "--ledger", sidecar.app.ledger_url, "--model", "m", "--json")
    assert only_group(recorded.stdout) == group


def test_a_crash_or_a_hang_fails_whatever_the_state(arguments, tmp_path):
    crashed = statewatch(*arguments(["crash"], "-k", 1, "--logs", tmp_path / "logs", expect=[]))
    assert only_group(crashed.stdout)["failures"]["signatures"]["unfinished"] == 1
    assert "| no API key" in crashed.stderr
    [log] = (tmp_path / "logs").iterdir()
    assert log.read_text() == "about to crash\nno API key\n"

    hung = statewatch(*arguments(["hang"], "-k", 1, "--timeout", "1s"))
    assert (hung.returncode, only_group(hung.stdout)["passed"]) == (0, 0)
    assert json.loads(hung.stdout)["notes"] == ["In 1 attempt the command reached its time limit."]


def test_an_agent_that_ends_its_own_run_must_still_finish(arguments):
    result = statewatch(*arguments(["give up", "finish and crash"], "-k", 2, expect=[]))
    assert only_group(result.stdout)["passed"] == 0
    assert "ended its run and then failed" in json.loads(result.stdout)["notes"][-1]


def test_ctrl_c_keeps_the_finished_attempts_and_stops_the_agent(arguments, tmp_path):
    command = [sys.executable, "-m", "statewatch", *arguments(["add 1", "add 2", "hang"])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trial:
        child = tmp_path / "child"
        pid = eventually(lambda: child.exists() and child.read_text(), 90)
        trial.send_signal(signal.SIGINT)
        output, _ = trial.communicate(timeout=60)
    assert trial.returncode == 130
    assert only_group(output)["per_task"][0]["outcomes"] == [True, False]
    assert json.loads(output)["notes"] == ["The trial stopped after 2 of 20 attempts."]
    eventually(lambda: has_ended(pid))


def test_a_tool_that_acts_outside_the_database_must_be_allowed(arguments, tmp_path):
    refused = statewatch(*arguments(["mail"], "-k", 1, expect=[]))
    assert only_group(refused.stdout)["passed"] == 0
    assert not (tmp_path / "mail").exists()
    allowed = statewatch(*arguments(["mail"], "-k", 1, "--allow-tool", "send_*", expect=[]))
    assert only_group(allowed.stdout)["cost_per_success"] == 0.25
    assert (tmp_path / "mail").exists()


def test_an_agent_that_forgets_its_run_saves_nothing(arguments):
    result = statewatch(*arguments(["forget the run", "nothing"], "-k", 2))
    assert only_group(result.stdout)["passed"] == 0
    assert "does not pass STATEWATCH_RUN on" in result.stderr


@pytest.mark.parametrize(
    ("flags", "expect", "message"),
    [
        ((), None, "tasks.jsonl:1: no policy applies"),
        ((), [{"tabel": "counters"}], "tasks.jsonl:1: "),
        (("--timeout", "soon"), [], "--timeout: cannot read"),
        (("-k", 2, "--min-pass-hat", "3=1"), [], "needs 3 attempts"),
        (("--", "no-such-agent"), [], "Cannot run no-such-agent"),
    ],
)
def test_bad_input_stops_it_before_the_agent_runs(arguments, tmp_path, flags, expect, message):
    result = statewatch(*arguments(["add 1"], *flags, expect=expect))
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert not (tmp_path / "variables.json").exists()
