import json

import pytest

from tests.support.sidecar import statewatch

NO_DELETES = """
version: 1
name: careful
workflows: [tidy]
require:
  - {name: no-deletes, table: "*", op: delete, check: false}
"""


@pytest.mark.long
def test_an_agent_that_crashes_at_once_passes_nowhere(
    make_module_app, serve_module, start_console, visit, tmp_path
):
    sidecar = serve_module(make_module_app("create table notes (id int primary key)"), NO_DELETES)
    (tmp_path / "tasks.txt").write_text("sweep\n")
    flags = ("--url", sidecar.url, "--workflow", "tidy", "-k", "5", "--json")
    trial = statewatch("trial", tmp_path / "tasks.txt", *flags, "--", "false")
    [group] = json.loads(trial.stdout)["groups"]
    assert (group["runs"], group["pass_at_1"]) == (5, 0)

    flags = ("--ledger", sidecar.app.ledger_url, "--min-pass-hat", "5=0.1", "--json")
    report = statewatch("report", *flags)
    assert (report.returncode, json.loads(report.stdout)["groups"]) == (1, [group])

    reader = visit(start_console(sidecar.app))
    assert "1 task, 5 attempts Counted as failed: 5 unfinished runs" in reader.read("/reliability")
    assert "pass@1 0%" in reader.read("/reliability")
    assert "Runs that passed 0%" in reader.read("/overview")
