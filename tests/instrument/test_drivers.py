"""Both kinds of tag, through each driver. The application must see what it sees without them."""

import json
import subprocess
import sys
from functools import cache

import pytest

from statewatch.database.cluster import Cluster
from tests.instrument.support import NOTES, PROGRAMS, notes_of, run, slot_on, tags_by_text
from tests.support.application import Application

DRIVERS = ["psycopg", "psycopg2", "asyncpg", pytest.param("sqlalchemy", marks=pytest.mark.long)]


@pytest.fixture(scope="module")
def sidecar(serve_module, app):
    return serve_module(app, attribution="tagged")


def texts_in(app):
    return sorted(text for (text,) in app.sql("select text from notes"))


def play(app, url, driver, instrumented=True):
    """What the application saw, and what it wrote."""
    app.sql("truncate notes restart identity")
    command = [sys.executable, PROGRAMS / "drivers.py", url, driver]
    command += [f"{driver}-1", "person", f"{driver}-2"]
    done = run(*command) if instrumented else subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), texts_in(app)


@cache
def untagged(app, driver):
    return play(app, app.owner_url, driver, instrumented=False)


@pytest.mark.parametrize("driver", DRIVERS)
def test_behind_the_gate(app, sidecar, driver):
    runs = [sidecar.open(id=f"{driver}-{number}") for number in (1, 2)]
    seen, texts = play(app, sidecar.gate_url, driver)
    assert (seen, texts) == untagged(app, driver)
    for run_id in runs:
        own = [text for text in texts if text.startswith(run_id)]
        assert own and notes_of(sidecar.finish(run_id)) == own


@pytest.mark.by_version
@pytest.mark.parametrize("driver", DRIVERS)
def test_in_the_wal(app, driver):
    expected = untagged(app, driver)
    with slot_on(app) as transactions:
        seen, texts = play(app, app.owner_url, driver)
        tags = tags_by_text(transactions())
    assert (seen, texts) == expected
    assert tags == {text: text.split()[0].replace("person", "") for text in texts}


def write_for_a_run(url, *statements):
    program = """
import sys, psycopg
from statewatch.instrument import acting_for
with acting_for("r-1"), psycopg.connect(sys.argv[1], autocommit=True) as connection:
    for statement in sys.argv[2:]:
        print(connection.execute(statement).statusmessage)
"""
    done = run(sys.executable, "-c", program, url, *statements)
    assert done.returncode == 0, done.stderr
    return done


def test_a_procedure_that_commits_works_and_is_reported(app):
    done = write_for_a_run(app.owner_url, "call note_and_commit('committed')")
    assert texts_in(app).count("committed") == 1
    assert "commits by itself cannot be tagged" in done.stderr


def test_asyncpg_still_prepares_a_stale_statement_again(make_app):
    program = """
import asyncio, sys, asyncpg
from statewatch.instrument import acting_for
async def main():
    connection = await asyncpg.connect(sys.argv[1])
    for column in "ab":
        await connection.execute(f"alter table notes add {column} int")
        print(len(await connection.fetchrow("insert into notes default values returning *")))
with acting_for("r-1"):
    asyncio.run(main())
"""
    done = run(sys.executable, "-c", program, make_app(NOTES, install=False).owner_url)
    assert (done.stdout, done.stderr) == ("3\n4\n", "")


def test_a_role_that_may_not_emit_messages_still_writes_and_is_told(make_app):
    app = make_app(NOTES, install=False)
    revoke = """do $$ declare f regprocedure; begin
      for f in select oid from pg_proc where proname = 'pg_logical_emit_message' loop
        execute format('revoke execute on function %s from public', f);
      end loop; end $$"""
    write_for_a_run(app.superuser_url, revoke)
    done = write_for_a_run(app.owner_url, "select note('x')")
    assert texts_in(app) == ["x"]
    assert "a run's SQL is not tagged" in done.stderr


@pytest.mark.long
def test_a_run_reads_on_a_standby():
    with Cluster({"wal_level": "logical"}) as cluster:
        app = Application(cluster, NOTES, install=False)
        cluster.stop()
        cluster.write_file("data/standby.signal", b"")
        cluster.start()
        assert app.sql("select pg_is_in_recovery()") == [(True,)]
        done = write_for_a_run(app.owner_url, "table notes", "begin", "table notes", "commit")
    assert (done.stdout.split("\n")[:2], done.stderr) == (["SELECT 0", "BEGIN"], "")


def test_two_runs_that_write_in_one_transaction_do_not_pass(app, serve_module):
    policy = "{version: 1, name: any, allow: [{name: notes, table: notes}]}"
    sidecar = serve_module(app, policy, attribution="tagged")
    program = """
import sys, psycopg
from statewatch.instrument import acting_for
with psycopg.connect(sys.argv[1]) as connection:
    for run in sys.argv[2:]:
        with acting_for(run):
            connection.execute("select note(%s)", [run])
"""
    first, second = sidecar.open(), sidecar.open()
    assert run(sys.executable, "-c", program, sidecar.gate_url, first, second).returncode == 0
    assert sidecar.finish(second)["verdict"] == "error"
