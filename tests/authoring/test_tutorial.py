import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from statewatch.database.cluster import free_port
from tests.support.application import PASSWORD

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


@pytest.mark.long
def test_its_commands_run_and_print_what_it_shows(make_app, cluster, tmp_path):
    app, gate, http = make_app(install=False), free_port(), free_port()
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text(), re.M | re.S)
    script = "".join(text for kind, text in blocks if kind == "sh")
    for theirs, ours in {
        "change-me": PASSWORD,
        "localhost:5432/shop": f"127.0.0.1:{cluster.port}/{app.name}",
        "6432/shop": f"{gate}/{app.name}",
        "shop_agent": app.role,
    }.items():
        script = script.replace(theirs, ours)
    programs = [Path(sys.executable).parent, cluster.programs, os.environ["PATH"]]
    environment = {
        **os.environ,
        "PATH": os.pathsep.join(map(str, programs)),
        "STATEWATCH_PG_LISTEN": f"127.0.0.1:{gate}",
        "STATEWATCH_HTTP_LISTEN": f"127.0.0.1:{http}",
        "STATEWATCH_METRICS_LISTEN": "127.0.0.1:0",
        "STATEWATCH_URL": f"http://127.0.0.1:{http}",
    }
    transcript = tmp_path / "transcript"
    with transcript.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", script],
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
            os.killpg(shell.pid, signal.SIGKILL)

    rest = transcript.read_text()
    for shown in "...".join(text for kind, text in blocks if kind == "text").split("..."):
        if not shown.strip():
            continue
        _, found, rest = rest.partition(shown.strip())
        assert found, f"{shown!r} is not where it should be in:\n{transcript.read_text()}"
