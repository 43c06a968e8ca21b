"""The command, in environments as people have them."""

import json
import os
import sys

import pytest

from tests.instrument.support import NOTES, ROOT, notes_now, run, web_peer
from tests.support.sidecar import statewatch

IS_LOADED = "import sys; print('statewatch.instrument.starting' in sys.modules)"


def test_the_command_keeps_its_sitecustomize_its_arguments_and_its_status(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWN = 'own'")
    program = f"{IS_LOADED}; import sitecustomize as s; print(s.OWN, sys.argv[1:]); sys.exit(7)"
    done = run(sys.executable, "-c", program, "--json", "-I", PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stdout, done.stderr) == (7, "True\nown ['--json', '-I']\n", "")


def test_it_imports_no_library_and_none_of_the_server():
    loaded = set(run(sys.executable, "-c", "import sys; print(*sys.modules)").stdout.split())
    assert "statewatch.instrument.for_psycopg" in loaded
    assert not loaded & {"psycopg", "asyncio", "ssl", "statewatch.client", "statewatch.config"}


def test_a_launcher_is_checked_for_having_started_a_python():
    done = run("sh", "-c", f'"$0" -c "{IS_LOADED}"', sys.executable)
    assert (done.stdout, done.stderr) == ("True\n", "")
    done = run("sh", "-c", f'"$0" -E -c "{IS_LOADED}"', sys.executable)
    assert done.stdout == "False\n"
    assert "sh has started no Python that loaded the instrument" in done.stderr


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ([sys.executable, "-X", "utf8", "-uI", "server.py"], "With -uI, Python would not load"),
        (["no-such-program"], "There is no program 'no-such-program'"),
    ],
)
def test_what_cannot_work_is_refused(command, cause):
    done = statewatch("instrument", "--", *command)
    assert done.returncode == 2 and cause in done.stderr


def test_json_runs_nothing():
    shown = json.loads(statewatch("instrument", "--json", "--", "false").stdout)
    assert shown["command"] == ["false"]
    assert shown["env"]["PYTHONPATH"].split(os.pathsep)[0] == str(
        ROOT / "statewatch/instrument/boot"
    )


def test_a_library_that_cannot_be_hooked_is_reported_and_works(tmp_path):
    (tmp_path / "asyncpg.py").write_text("VERSION = 99")
    program = "import asyncpg; print(asyncpg.VERSION)"
    done = run(sys.executable, "-c", program, PYTHONPATH=str(tmp_path))
    assert done.stdout == "99\n" and "cannot hook this version of asyncpg" in done.stderr


@pytest.mark.programs
@pytest.mark.long
def test_the_applications_own_opentelemetry_keeps_working(make_app, serve):
    sidecar = serve(make_app(NOTES))
    program = """
import sys, psycopg, psycopg2
from statewatch.instrument import acting_for
for driver in (psycopg, psycopg2):
    with acting_for(sys.argv[2]), driver.connect(sys.argv[1]) as connection:
        connection.cursor().execute("select note(%s)", [driver.__name__])
"""
    run_id = sidecar.open()
    exporters = ["--traces_exporter=console", "--metrics_exporter=none", "--logs_exporter=none"]
    launcher = [web_peer("opentelemetry-instrument"), *exporters]
    done = run(*launcher, web_peer("python"), "-c", program, sidecar.gate_url, run_id)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count('"db.statement": "select note(%s)"') == 2
    assert notes_now(sidecar, run_id) == ["psycopg", "psycopg2"]
