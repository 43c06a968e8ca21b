"""Backups, restores and replication of a database on which `init` has run."""

import psycopg
import pytest

from statewatch.database.cluster import Cluster
from tests.database.support import EVENTS, TICKETS, advised_flags, direct_write, program, run_sql
from tests.support.application import PASSWORD, Application
from tests.support.sidecar import eventually

WRITE = "insert into tickets (status) values ('open')"
PUBLISH = "create publication everything for all tables"
RIGHTS = """
select name, grantee::regrole::text, privilege_type from (
    select relname::text, relacl from pg_class where relnamespace = 'statewatch'::regnamespace
    union all
    select attname, attacl from pg_attribute where attrelid::regclass::text ~ '^statewatch'
    union all
    select proname, coalesce(proacl, acldefault('f', proowner)) from pg_proc
    where pronamespace = 'statewatch'::regnamespace
) as objects (name, acl), aclexplode(acl)
where grantee <> 'owner'::regrole order by 1, 2, 3
"""


def one_run(sidecar):
    run = sidecar.open()
    with sidecar.connect(run) as connection:
        connection.execute(WRITE)
    sidecar.finish(run)
    eventually(lambda: sidecar.app.sql("select statewatch.has_ended(%s)", [run]) == [(True,)])


@pytest.fixture(scope="module")
def source(make_module_app, serve_module):
    """It was published before `init`, and has a run in its ledger."""
    app = make_module_app(TICKETS + EVENTS, install=False)
    run_sql(app.superuser_url, PUBLISH)
    app.install()
    sidecar = serve_module(app)
    one_run(sidecar)
    sidecar.stop()
    return app


def test_every_table_that_can_be_published_has_a_replica_identity(source):
    lacking = """
        select relname from pg_class c
        where relnamespace = 'statewatch'::regnamespace and relkind = 'r' and relpersistence = 'p'
            and relreplident <> 'f'
            and not exists (select from pg_index where indrelid = c.oid and indisprimary)
    """
    assert source.sql(lacking) == []


def test_doctor_and_verify_notice_a_ledger_that_cannot_be_sealed(make_app, doctor, command):
    app = make_app(TICKETS)
    run_sql(app.superuser_url, PUBLISH)
    assert doctor(app).code == 0
    assert app.sql("select count(*) from statewatch.entries") == [(0,)]
    app.sql("alter table statewatch.inbox replica identity default")
    app.sql("select statewatch.append_evidence('waiting')")
    assert "cannot be written or sealed" in doctor(app).out
    assert "Nothing was checked" in command("audit", "verify", "--ledger", app.ledger_url).out


def test_what_it_means_for_them_is_said_first(make_app, init):
    app = make_app(TICKETS, install=False)
    backup = f"{app.name}_backup"
    run_sql(app.superuser_url, f"{PUBLISH}; create role {backup} login password '{PASSWORD}'")
    app.sql(f"grant select on tickets, tickets_id_seq to {backup}")
    said = init(app).err.partition("[1/1]")[0]
    assert "the ledger is published too" in said
    assert f"pg_dump as {backup} will be refused" in said
    run_sql(app.superuser_url, f"grant pg_read_all_data to {backup}")
    program(app, "pg_dump", app.cluster.url(app.name, backup, PASSWORD))
    assert "Note" not in init(app).err


def test_init_repairs_a_restore_without_owners_and_grants(source, make_app, init, doctor, serve):
    copy = make_app(install=False)
    copy.role, copy.agent_url = source.role, source.cluster.url(copy.name, source.role, PASSWORD)
    dump = program(source, "pg_dump", "-Fc", source.owner_url)
    flags = ["--no-owner", "--no-acl", "--no-publications"]
    program(copy, "pg_restore", *flags, "-d", copy.owner_url, input=dump)
    # As if it came from a cluster that has seen more transactions.
    copy.sql("update statewatch.chain set seen = '4000000000:4000000000:'")
    assert advised_flags(doctor(copy).out) == [[], []]
    assert "Repeat any REVOKE" in init(copy).err
    assert doctor(copy).code == 0
    assert copy.sql(RIGHTS) == source.sql(RIGHTS)
    copy.sql("select statewatch.append_evidence('new'); select statewatch.seal()")
    assert copy.sql("select count(*) from statewatch.inbox") == [(0,)]
    one_run(serve(copy))


def test_one_schema_into_a_database_without_statewatch(source, make_app, tmp_path):
    staging, dump, listing = make_app(install=False), tmp_path / "dump", tmp_path / "list"
    program(source, "pg_dump", "-Fc", "-n", "public", "-f", dump, source.owner_url)
    entries = program(source, "pg_restore", "-l", dump).splitlines(keepends=True)
    listing.write_bytes(b"".join(entry for entry in entries if b" statewatch_" not in entry))
    flags = ["--no-owner", "--no-acl", "-n", "public", "-L", listing]
    program(staging, "pg_restore", *flags, "-d", staging.owner_url, dump)
    assert staging.sql("select status from tickets") == [("open",)]
    staging.install()
    assert direct_write(staging.agent_url, WRITE) == "guarded"


@pytest.mark.by_version
def test_entries_are_sealed_in_the_order_of_their_writing(make_app):
    """Whichever transaction began first, and whatever the clock does."""
    app = make_app(TICKETS)
    backwards = "to_timestamp(-extract(epoch from clock_timestamp()))"
    app.sql(f"alter table statewatch.inbox alter written_at set default {backwards}")
    write = "select statewatch.append_evidence(statewatch.entry('note', '{}', '%d')::bytea)"
    with psycopg.connect(app.owner_url) as early:
        early.execute(f"set transaction isolation level repeatable read; {WRITE}")
        for number in range(5):
            app.sql(write % number)
        early.execute(write % 5)
        app.sql(write % 6)
    app.sql("select statewatch.seal()")
    sealed = app.sql("select (body::json->>'data')::int from statewatch.entries order by seq")
    assert sealed == [(number,) for number in range(7)]


@pytest.mark.long
def test_a_subscriber_goes_on_once_it_has_the_ledgers_tables(serve, make_app):
    with Cluster({"wal_level": "logical"}) as publisher:
        app, replica = (
            Application(publisher, TICKETS, install=False),
            make_app(TICKETS, install=False),
        )
        run_sql(app.superuser_url, PUBLISH)
        subscribe = f"create subscription s connection '{app.superuser_url}' publication everything"
        run_sql(replica.superuser_url, subscribe)
        try:
            app.install()
            sidecar = serve(app)
            one_run(sidecar)
            tables = program(app, "pg_dump", "-sOx", "-n", "statewatch", app.owner_url)
            program(replica, "psql", "-X", "-q", replica.superuser_url, input=tables)
            one_run(sidecar)
            sidecar.stop()
            eventually(lambda: replica.sql("select count(*) from tickets") == [(2,)])
        finally:
            run_sql(replica.superuser_url, "drop subscription s")
