import ast
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from statewatch import demo
from tests.support.sidecar import eventually, statewatch


@pytest.fixture
def scratch():
    """A TMPDIR that the account which runs PostgreSQL can enter."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


def leftovers(scratch):
    """Files in the demo's TMPDIR, and processes that work there."""
    found = list(scratch.iterdir())
    for link in Path("/proc").glob("[0-9]*/cwd"):
        try:
            found += [link] if str(link.readlink()).startswith(str(scratch)) else []
        except OSError:
            continue
    return found


@contextmanager
def started(scratch, output, *flags):
    command = [sys.executable, "-m", "statewatch", "demo", *flags]
    with output.open("w") as file:
        env = {**os.environ, "TMPDIR": str(scratch)}
        process = subprocess.Popen(command, stdout=file, stderr=file, env=env)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


def test_it_shows_each_kind_and_a_block_whatever_the_environment_says(scratch):
    elsewhere = {"STATEWATCH_MODE": "observe", "PGSSLMODE": "require", "PGOPTIONS": "-c x=y"}
    done = statewatch("demo", env={"TMPDIR": str(scratch), **elsewhere})
    assert (done.returncode, done.stderr) == (0, "")
    assert re.findall(r"verdict +(.*\S)", done.stdout) == [
        "PASS",
        "SILENT FAILURE: wrong",
        "SILENT FAILURE: missing",
        "SILENT FAILURE: extra",
        "SILENT FAILURE: missing",
        "PASS",
    ]
    observed, enforced = done.stdout.split("Enforce mode")
    assert "scripted" in observed
    assert "REFUSED" not in observed
    assert re.search(r"REFUSED .*The shipment is still stuck.* ok ", " ".join(enforced.split()))
    assert re.search(r"intent +cancellation.*All done.*SILENT FAILURE: missing", observed, re.S)
    assert len(re.findall(r"^statewatch_silent_effects_total\{.*\} 1\.0$", enforced, re.M)) == 4
    assert leftovers(scratch) == []


def test_from_the_wal_it_shows_each_kind_and_leaves_a_persons_change_alone(scratch):
    done = statewatch("demo", "--capture", "wal", env={"TMPDIR": str(scratch)})
    assert (done.returncode, done.stderr) == (0, "")
    failures = [f"SILENT FAILURE: {kind}" for kind in ("wrong", "missing", "extra", "missing")]
    assert re.findall(r"verdict +(.*\S)", done.stdout) == ["PASS", *failures, "PASS"]
    assert re.findall(r"saved +(\w+ \d+)", done.stdout.partition("6. ")[2]) == ["tickets 13"]
    assert leftovers(scratch) == []


@pytest.mark.long
def test_keep_serves_what_the_wal_showed(scratch, tmp_path):
    output = tmp_path / "output"
    with started(scratch, output, "--keep", "--capture", "wal") as process:
        eventually(lambda: "audit verify" in output.read_text() or process.poll() is not None, 200)
        console = re.search(r"^  console +(\S+)", output.read_text(), re.M)[1].rstrip("/")
        assert "cancellation" in httpx.get(f"{console}/runs", trust_env=False, timeout=60).text
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert leftovers(scratch) == []


@pytest.mark.long
def test_ctrl_c_during_start_up_leaves_nothing(scratch, tmp_path):
    with started(scratch, tmp_path / "output") as process:
        eventually(lambda: list(scratch.glob("*/desk-sidecar.log")), 90)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) != 0
    assert "Traceback" not in (tmp_path / "output").read_text()
    assert leftovers(scratch) == []


@pytest.mark.long
def test_keep_serves_and_the_commands_that_it_prints_work(scratch, tmp_path):
    output = tmp_path / "output"
    with started(scratch, output, "--keep") as process:
        eventually(lambda: " trial " in output.read_text() or process.poll() is not None, 200)
        text = output.read_text()
        assert process.poll() is None, text
        console = re.search(r"^  console +(\S+)", text, re.M)[1].rstrip("/")
        for page, words in (("approvals", "large-refund"), ("reliability", "cancel-jacket")):
            assert words in httpx.get(f"{console}/{page}", trust_env=False, timeout=60).text

        env = dict(re.findall(r"^  export (\w+)=(\S+)", text, re.M))
        commands = re.findall(r"^  \S*statewatch'? (.*)", text, re.M)
        assert [command.split()[0] for command in commands] == [
            "runs",
            "approvals",
            "audit",
            "trial",
        ]
        for command in commands:
            done = statewatch(*shlex.split(command.replace("-k 20", "-k 2")), env=env)
            assert done.returncode == 0, done.stdout + done.stderr
        assert "pass^" in done.stdout
        eventually(lambda: re.search(r"approved.*verdict +PASS", output.read_text(), re.S))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert leftovers(scratch) == []


def test_the_tool_server_knows_nothing_of_statewatch():
    tree = ast.parse(Path(demo.__file__).with_name("tool_server.py").read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports
    assert not [node for node in imports if "statewatch" in ast.unparse(node)]
