"""Programs under `statewatch instrument`, and who they say wrote each row."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.mcp.conftest import listens
from tests.support.sidecar import eventually

PROGRAMS = Path(__file__).parent / "programs"
ROOT = Path(__file__).parents[2]
NOTES = """
create table notes (id serial primary key, text text unique deferrable initially deferred);
create function note(text) returns int language sql
  as 'insert into notes (text) values ($1) returning id';
create procedure note_and_commit(what text) language plpgsql
  as 'begin perform note(what); commit; end';
"""


def instrumented(*command):
    return [sys.executable, "-m", "statewatch", "instrument", "--", *map(str, command)]


def run(*command, **variables):
    environment = {**os.environ, **variables}
    options = {"env": environment, "capture_output": True, "text": True, "timeout": 120}
    return subprocess.run(instrumented(*command), **options)


@contextmanager
def listening(command, port, **variables):
    with subprocess.Popen(command, env={**os.environ, **variables}, cwd=PROGRAMS) as process:
        try:
            eventually(lambda: process.poll() is not None or listens(port), 90)
            assert process.poll() is None
            yield process
        finally:
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()


def notes_of(run):
    """The texts that a run, as the API gives it, has written."""
    return sorted(change["after"]["text"] for change in run["changes"])


def notes_now(sidecar, run_id):
    return notes_of(sidecar.post(f"/v1/runs/{run_id}/check"))


@contextmanager
def slot_on(app):
    """Yields a function that gives each transaction since its last call as (tags, texts)."""
    with psycopg.connect(app.superuser_url, autocommit=True) as connection:
        connection.execute("create publication notes for table notes")
        connection.execute(
            "select pg_create_logical_replication_slot(%s, 'pgoutput', true)", [app.name]
        )
        try:
            yield lambda: _transactions(connection, app.name)
        finally:
            connection.execute("drop publication notes")
            connection.execute("select pg_drop_replication_slot(%s)", [app.name])


def _transactions(connection, slot):
    connection.execute("checkpoint")  # the test cluster does not wait for its WAL
    changes = """select data from pg_logical_slot_get_binary_changes(%s, null, null,
        'proto_version', '1', 'publication_names', 'notes', 'messages', 'true')"""
    found = []
    for (data,) in connection.execute(changes, [slot]):
        if data[:1] == b"B":
            found.append((set(), []))
        elif data[:1] == b"M":
            assert data[1] == 1 and data[10:].startswith(b"statewatch\0")  # a transactional one
            found[-1][0].add(data[25:].decode())
        elif data[:1] == b"I":
            second_column = 13 + int.from_bytes(data[9:13])
            found[-1][1].append(data[second_column + 5 :].decode())
    return [each for each in found if each != (set(), [])]


def tags_by_text(transactions):
    assert all(texts for _, texts in transactions), "a transaction that wrote nothing has a tag"
    return {text: ",".join(sorted(tags)) for tags, texts in transactions for text in texts}


def web_peer(program):
    path = ROOT / ".tools" / "web-peers" / "bin" / program
    assert path.exists(), "run tools/install/web-peers.sh"
    return str(path)


def recipe(heading):
    """The first block of code under a heading of the manual's page."""
    page = (ROOT / "docs" / "shared-backends.md").read_text()
    return re.search(f"## {heading}\n.*?```\\w+\n(.*?)```", page, re.DOTALL)[1]
