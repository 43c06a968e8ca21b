import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from statewatch.database.cluster import free_port
from tests.support.sidecar import statewatch

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def test_its_commands_run_and_print_what_it_shows(tmp_path):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text(), re.M | re.S)
    [sandbox] = [text.split() for kind, text in blocks if kind == "console"]
    script = "".join(text for kind, text in blocks if kind == "sh")
    http = f"127.0.0.1:{free_port()}"
    environment = {
        **os.environ,
        "STATEWATCH_PG_LISTEN": "127.0.0.1:0",
        "STATEWATCH_HTTP_LISTEN": http,
        "STATEWATCH_METRICS_LISTEN": "127.0.0.1:0",
        "STATEWATCH_URL": f"http://{http}",
    }
    transcript = tmp_path / "transcript"
    with transcript.open("w") as output:
        shell = subprocess.Popen(
            [sys.executable, "-m", *sandbox, "--", "bash", "-e", "-o", "pipefail", "-c", script],
            cwd=tmp_path,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        assert shell.wait(240) == 0, transcript.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)

    rest = transcript.read_text()
    for shown in "...".join(text for kind, text in blocks if kind == "text").split("..."):
        if not shown.strip():
            continue
        _, found, rest = rest.partition(shown.strip())
        assert found, f"{shown!r} is not where it should be in:\n{transcript.read_text()}"


def test_the_readmes_first_step_works_in_the_sandbox(tmp_path):
    readme = (TUTORIAL.parents[1] / "README.md").read_text()
    (tmp_path / "policy.yaml").write_text(re.search(r"```yaml\n(.*?)```", readme, re.S)[1])
    first_step = re.search(r"```sh\n(statewatch init --capture wal.*?)```", readme, re.S)[1]
    tables = (
        "create table orders (id int primary key, status text); create table refunds (order_id int)"
    )
    checking = re.sub(
        r"statewatch serve (.*) --mcp \S+", r"statewatch doctor \1", first_step, flags=re.S
    )
    script = f'psql -q "$OWNER_URL" -c "{tables}"\n{checking}'
    done = statewatch("sandbox", "--", "bash", "-e", "-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_unset_variable_is_named_as_the_cause():
    done = statewatch("init", "--ledger-only", "--database", "")
    assert (done.returncode, "is empty" in done.stderr) == (2, True)
