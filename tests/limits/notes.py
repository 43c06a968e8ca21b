"""The application of these tests."""

import psycopg
import pytest

from tests.support.sidecar import eventually

SCHEMA = "create table notes (id int primary key, run text, text text not null default '')"
EACH = """
version: 1
name: each
workflows: [support]
mode: enforce
require:
  - {name: polite, table: notes, check: "new.text <> 'rude'"}
expect:
  - {name: noted, table: notes, op: insert, count: {min: 1}}
"""
WHOLE = """
version: 1
name: whole
workflows: [whole]
mode: enforce
commit: per_run
allow:
  - {table: notes}
"""
SLOW = """
version: 1
name: slow
workflows: [slow]
mode: enforce
require:
  - {name: takes-time, table: notes, check: "(select true from pg_sleep(new.text::float8))"}
"""
_WRITE = "insert into notes select coalesce(max(id), 0) + 1 + %s, %s, %s from notes"


def write(sidecar, run, text="", gap=0):
    """Add a note in the run's name. `gap` keeps its id clear of uncommitted ones."""
    with sidecar.connect(run) as connection:
        connection.execute(_WRITE, [gap, run, text])


def refused(action, *arguments, error=psycopg.errors.CheckViolation):
    with pytest.raises(error) as raised:
        action(*arguments)
    return str(raised.value)


def saved(sidecar, run):
    return sidecar.app.sql("select count(*) from notes where run = %s", [run])[0][0]


def ended(sidecar, run):
    """The run, once this sidecar shows its ending."""
    return eventually(lambda: (shown := sidecar.get(run)).get("ending") and shown)


def start_call(sidecar, run):
    return sidecar.post(f"/v1/runs/{run}/calls", tool="note", arguments={})


def finish_call(sidecar, run, call):
    return sidecar.post(f"/v1/runs/{run}/calls/{call['id']}/finish", is_error=False)


def admin(app, statement):
    with psycopg.connect(app.superuser_url, autocommit=True) as connection:
        connection.execute(statement)


def readiness(sidecar):
    return sidecar.http.get(f"{sidecar.metrics_url}/readyz").text.strip()


def is_ready(sidecar):
    return sidecar.http.get(f"{sidecar.metrics_url}/readyz").status_code == 200


def open_again(sidecar, workflow="support"):
    def attempt():
        return sidecar.http.post("/v1/runs", json={"workflow": workflow}).json().get("id")

    return eventually(attempt)
