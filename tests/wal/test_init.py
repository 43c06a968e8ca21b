"""`init --capture wal`: what it leaves, what it takes away, and that no write fails for it."""

import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest

from tests.database.support import EVENTS, TICKETS, program, run_sql
from tests.support.application import PASSWORD
from tests.support.sidecar import statewatch
from tests.wal.support import init

pytestmark = pytest.mark.by_version

AWKWARD = f"""{TICKETS} {EVENTS}
create table keyless (n int, body json);
create table deferred (id int primary key deferrable);
create table indexed (code int not null); create unique index by_code on indexed (code);
alter table indexed replica identity using index by_code;
create table nothing (id int primary key); alter table nothing replica identity nothing;
create table was_full (id int primary key); alter table was_full replica identity full;
create table doubled (id int primary key, twice int generated always as (id * 2) stored);
create table heir () inherits (tickets);
create table log (day int, n int) partition by list (day);
create table log_1 partition of log for values in (1);
create table "it's $$ odd; --" (id int);
create unlogged table scratch (n int);
create view open_tickets as select * from tickets;
"""
IDENTITIES = """
select relname, relreplident from pg_class
where relkind = 'r' and relnamespace = 'public'::regnamespace
"""
FIRST_COLUMNS = """
select attrelid::regclass::text, attname from pg_attribute join pg_class c on c.oid = attrelid
where attnum = 1 and relkind = 'r' and relnamespace = 'public'::regnamespace
"""


def published(app):
    query = "select tablename from pg_publication_tables where pubname = 'statewatch'"
    return {name for (name,) in app.sql(query)}


def identities(app):
    return dict(app.sql(IDENTITIES))


def writes(app):
    """PostgreSQL checks a table's identity whether or not a row is found."""
    return [
        statement
        for table, column in app.sql(FIRST_COLUMNS)
        for statement in (
            f"update {table} set {column} = {column}",
            f"delete from {table} where false",
        )
    ]


def assert_writable(app):
    app.sql(";".join(writes(app)))


def dump(app):
    lines = program(app, "pg_dump", "--create", app.superuser_url).decode().splitlines()
    return [line for line in lines if not line.startswith(("\\restrict", "\\unrestrict"))]


def has_role(app):
    return bool(app.sql("select from pg_roles where rolname = %s", [app.role]))


@contextmanager
def writing(app):
    """The application at work. Leaving the block raises what a write of it met."""
    stop, statements = threading.Event(), writes(app)

    def work():
        rounds = 0
        with psycopg.connect(app.owner_url, autocommit=True) as connection:
            while not stop.wait(0.002):
                for statement in statements:
                    connection.execute(statement)
                rounds += 1
        return rounds

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(work)
        try:
            yield
        finally:
            stop.set()
        assert worker.result() > 0


def test_it_comes_and_goes_under_writes_and_leaves_nothing(make_app):
    app = make_app(AWKWARD, install=False)
    before, tables = dump(app), identities(app).keys() - {"scratch"}
    with writing(app):
        said = json.loads(init(app, "--json").stdout)
        assert published(app) == tables
        assert identities(app) == dict.fromkeys(tables, "f") | {"scratch": "d"}
        assert (said["watched"], said["created_roles"]) == (
            11,
            [{"name": app.role, "password": None}],
        )
        assert any("--exclude public.scratch" in warning for warning in said["warnings"])
        assert app.sql("select from pg_trigger where not tgisinternal") == []
        assert app.sql("select from pg_namespace where nspname = 'statewatch'") == []

        assert run_sql(app.watcher_url, "select from open_tickets, events, keyless") == []
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            run_sql(app.watcher_url, "delete from tickets")
        assert "alter " not in init(app, "--print-sql").stdout  # nothing is left to do
        init(app, "--remove")
    assert dump(app) == before and not has_role(app)
    assert "nothing was changed" in init(app, "--remove").stdout


@pytest.mark.long
def test_a_long_transaction_puts_off_its_table_and_holds_up_no_write(make_app):
    app = make_app(f"{TICKETS} create table keyless (n int)", install=False)
    with psycopg.connect(app.owner_url) as report, ThreadPoolExecutor(1) as pool:
        report.execute("select from keyless")
        running = pool.submit(init, app, "--wait", "1", code=2)
        while not running.done():
            app.sql("set lock_timeout = '20s'; update keyless set n = 1")
            time.sleep(0.02)
        assert f"process {report.info.backend_pid}" in running.result().stderr
        assert published(app) == {"tickets"}
    init(app, "--remove")
    assert set(identities(app).values()) == {"d"} and not has_role(app)


def test_later_tables_and_partitions_can_be_written_and_a_rerun_takes_them_in(make_app):
    app = make_app(AWKWARD)
    before = published(app)
    app.sql(
        "create table events_cn partition of events for values in ('cn');"
        "create table log_2 partition of log for values in (2); create table later (n int);"
        "alter table tickets drop constraint tickets_pkey;"
        "alter table keyless add twice int generated always as (n * 2) stored;"
        "alter table nothing rename to renamed; drop index by_code; drop table deferred"
    )
    assert_writable(app)
    assert published(app) - before == {"events_cn", "renamed"}
    init(app)
    assert published(app) - before == {"events_cn", "renamed", "log_2", "later"}
    assert identities(app)["events_cn"] == "f"
    init(app, "--remove")
    changed = {name: kind for name, kind in identities(app).items() if kind != "d"}
    assert changed == {"renamed": "n", "was_full": "f"}


@pytest.mark.long
def test_without_full_only_tables_with_a_key_are_published(make_app):
    app = make_app(AWKWARD, install=False)
    before = identities(app)
    init(app)
    with writing(app):
        said = init(app, "--keep-identity", "*").stderr
    assert identities(app) == before and "without their earlier values" in said
    assert published(app) == {"tickets", "events_eu", "events_us", "indexed", "was_full", "doubled"}
    init(app)
    assert identities(app) == before
    init(app, "--reset")
    assert "keyless" in published(app)


@pytest.mark.long
def test_tables_and_schemas_can_be_chosen(make_app):
    app = make_app(f"{AWKWARD} create schema crm; create table crm.notes (n int)", install=False)
    init(app, "--table", "tickets", "--table", "e*", "--table", "crm.*")
    assert published(app) == {"tickets", "events_eu", "events_us", "notes"}
    assert run_sql(app.watcher_url, "select from crm.notes") == []
    init(app, "--exclude", "events")
    assert published(app) == {"tickets", "notes"} and identities(app)["events_eu"] == "d"
    for table in ("events", "keyless"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            run_sql(app.watcher_url, f"select from {table}")
    init(app, "--remove")
    assert not has_role(app)


def test_other_publications_go_on_working(make_app):
    app = make_app(
        f"{AWKWARD} create publication feed for table tickets (id), doubled", install=False
    )
    app.sql("alter publication feed drop table heir; alter publication feed add table was_full")
    assert "the publication feed leaves out" in init(app).stderr
    assert identities(app)["tickets"] == "d" and "tickets" in published(app)
    assert_writable(app)
    app.sql("alter publication feed add table keyless")  # which it can, thanks to FULL
    assert "keyless keeps REPLICA IDENTITY FULL" in init(app, "--remove").stderr
    assert_writable(app)


VIRTUAL = "add one int generated always as (1) virtual"


@pytest.mark.parametrize(
    ("since", "migration", "still_published"),
    [
        (15, "alter table kept drop constraint kept_pkey", {"doubled", "keyless"}),
        (18, f"alter table doubled {VIRTUAL}; alter table keyless {VIRTUAL}", {"doubled", "kept"}),
        # As an upgrade to 18 leaves it.
        (
            18,
            "alter publication statewatch set (publish_generated_columns = none)",
            {"doubled", "kept", "keyless"},
        ),
    ],
)
def test_a_rerun_ends_the_failures_that_a_migration_can_bring(
    make_app, since, migration, still_published
):
    schema = """
        create table kept (id int primary key); create table keyless (n int);
        create table doubled (id int primary key, twice int generated always as (id * 2) stored)
    """
    app = make_app(schema, install=False)
    if int(app.sql("show server_version_num")[0][0]) < since * 10000:
        pytest.skip(f"it takes PostgreSQL {since}")
    app.install(kept_identities=["kept"])
    app.sql(migration)
    with pytest.raises(psycopg.Error, match="cannot update table"):
        assert_writable(app)
    app.install()
    assert_writable(app)
    assert published(app) == still_published


@pytest.mark.long
def test_a_dba_can_run_the_script_and_the_owner_remove_it_from_a_restored_dump(make_app):
    app, copy = make_app(AWKWARD, install=False), make_app(install=False)
    before = dump(app)
    script = init(app, "--print-sql").stdout
    assert dump(app) == before and not has_role(app)
    original, psql = identities(app), ("psql", "-Xq", "-v", "ON_ERROR_STOP=1")
    program(app, *psql, app.superuser_url, input=script.encode())
    assert "may not read the WAL" not in init(app).stderr

    program(app, *psql, copy.superuser_url, input=program(app, "pg_dump", app.superuser_url))
    assert "The role" in init(app, "--remove", url=copy.owner_url).stderr
    assert identities(copy) == original and published(copy) == set()
    assert app.sql("select rolreplication from pg_roles where rolname = %s", [app.role]) == [
        (True,)
    ]


@pytest.mark.long
def test_a_script_that_goes_on_past_a_busy_table_does_no_harm(make_app):
    app = make_app(f"{EVENTS} alter table events_eu replica identity nothing", install=False)
    before = identities(app)
    for flags in ([], ["--remove"]):
        script = init(app, *flags, "--print-sql").stdout
        with psycopg.connect(app.owner_url) as report:
            report.execute("select from events_eu")
            command = [app.cluster.programs / "psql", "-Xq", app.superuser_url]
            done = subprocess.run(command, input=script, capture_output=True, text=True)
            assert "timeout" in done.stderr
        assert_writable(app)
        init(app, *flags)
    assert identities(app) == before and not has_role(app)


@pytest.mark.long
def test_an_owner_is_told_what_to_ask_the_dba_for(make_app):
    app = make_app(TICKETS, install=False)
    asked = f'ALTER ROLE "{app.role}" REPLICATION;'
    assert asked in init(app).stderr
    run_sql(app.superuser_url, asked)
    assert "Warning" not in init(app).stderr


@pytest.mark.long
def test_on_rds_the_owner_gives_the_right_and_takes_it_back(make_app):
    app = make_app(TICKETS, install=False)
    run_sql(
        app.superuser_url,
        "create role rds_replication; grant rds_replication to owner with admin option;"
        f"create role {app.role} login; grant select on tickets to {app.role}",
    )
    try:
        before = dump(app)
        assert "Warning" not in init(app).stderr
        init(app, "--remove")
        assert app.sql(f"select pg_has_role('{app.role}', 'rds_replication', 'member')") == [
            (False,)
        ]
        assert dump(app) == before
    finally:
        run_sql(app.superuser_url, "drop role rds_replication")


def test_the_ledger_goes_into_a_database_of_its_own(make_app):
    app = make_app(install=False)
    command = ("init", "--ledger-only", "--database", app.ledger_database.owner_url, "--json")
    first, second = (
        json.loads(statewatch(*command, env={"STATEWATCH_LEDGER_PASSWORD": PASSWORD}).stdout)
        for _ in range(2)
    )
    assert first["migrations"] and not second["migrations"]
    assert statewatch("audit", "verify", "--ledger", app.ledger_url).returncode == 0


@pytest.mark.long
def test_mistakes_are_named_and_change_nothing(make_app):
    app = make_app(TICKETS)
    before, database = dump(app), ("init", "--database", app.owner_url)
    for flags, words in (
        (["--role", app.role], "Add --capture wal"),
        (["--role", "another", "--capture", "wal"], f"set up for the role {app.role}"),
        (["--role", "owner", "--capture", "wal"], "Cannot watch as owner"),
        (["--capture", "wal"], "--role"),
        (["--role", "another", "--keep-identity", "*"], "goes with --capture wal"),
        (["--ledger-only", "--remove"], "--ledger-only takes no"),
    ):
        done = statewatch(*database, *flags)
        assert done.returncode == 2 and words in done.stderr
    assert dump(app) == before
    app.sql("comment on publication statewatch is 'ours'")
    assert "init did not make it" in init(app, "--remove", code=2).stderr
