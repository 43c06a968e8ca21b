"""`statewatch init`, as an operator or a DBA runs it."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import psycopg
import pytest

from statewatch.database import schema as own_schema
from statewatch.database.cluster import Cluster
from tests.database.support import EVENTS, TICKETS, direct_write, run_sql
from tests.support.application import PASSWORD, Application

WRITE = "insert into tickets (status) values ('open')"
FOOTPRINT = """
select (select array_agg(nspname order by nspname) from pg_namespace),
    (select array_agg((oid, tgenabled)::text order by oid) from pg_trigger),
    (select array_agg(rolname order by rolname) from pg_roles),
    (select array_agg((oid, relacl)::text order by oid) from pg_class where oid >= 16384)
"""


def login(app, suffix, options=""):
    name = f"{app.name}_{suffix}"
    run_sql(app.superuser_url, f"create role {name} login {options} password '{PASSWORD}'")
    return name, app.cluster.url(app.name, name, PASSWORD)


def psql(app, url, script):
    arguments = [app.cluster.programs / "psql", "-X", "-q", "-v", "ON_ERROR_STOP=1", url]
    done = subprocess.run(arguments, input=script, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.long
def test_generated_passwords_work_and_are_shown_once(init, doctor):
    with Cluster() as fresh:  # on which statewatch_ledger does not exist yet
        app = Application(fresh, TICKETS, install=False)
        unset = {"STATEWATCH_ROLE_PASSWORD": None, "STATEWATCH_LEDGER_PASSWORD": None}
        shown = dict(re.findall(r"Password of (\S+) .*: (\S+)", init(app, **unset).out))
        agent, ledger = (fresh.url(app.name, role, password) for role, password in shown.items())
        assert "Password" not in init(app, **unset).out
        assert doctor(app, url=agent, ledger=ledger).code == 0
        assert direct_write(agent, WRITE) == "guarded"
        assert direct_write(ledger, "select from tickets") == "denied"
        assert direct_write(app.owner_url, WRITE) == "committed"


def test_a_given_password_is_used_and_never_shown(make_app, init):
    app, password = make_app(TICKETS, install=False), "it's a \\ pässword"
    done = init(app, STATEWATCH_ROLE_PASSWORD=password)
    assert "pässword" not in done.out + done.err
    assert direct_write(app.cluster.url(app.name, app.role, quote(password)), WRITE) == "guarded"


def test_running_it_again_changes_nothing_and_waits_for_no_writer(make_app, init):
    app = make_app(TICKETS + EVENTS + "create view recent as table tickets")
    app.sql(f"revoke delete on tickets from {app.role}; revoke all on recent from {app.role}")
    before = app.sql(FOOTPRINT)
    with psycopg.connect(app.owner_url) as busy:
        busy.execute(WRITE)
        assert "gated on 2 tables in public" in init(app).out
    assert app.sql(FOOTPRINT) == before


def test_several_at_once_all_succeed(make_app):
    make_app()
    app = make_app(TICKETS, install=False)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: app.install(), range(3)))
    assert direct_write(app.agent_url, WRITE) == "guarded"


def test_an_owner_without_createrole_needs_the_roles_made_first(make_app, init, doctor):
    make_app()
    app = make_app(install=False)
    owner, url = login(app, "owner")
    run_sql(app.superuser_url, f"alter database {app.name} owner to {owner}")
    run_sql(url, TICKETS)
    refused = init(app, url=url)
    assert refused.code == 2
    assert f"CREATEROLE (or create {app.role} beforehand)" in refused.err
    login(app, "agent")
    assert "exists already" in init(app, url=url).out
    assert direct_write(app.agent_url, "select from tickets") == "denied"  # its rights stay
    found = doctor(app)
    assert (found.code, "has no right on any table" in found.out) == (1, True)
    run_sql(url, re.search("run: (GRANT.*;)", found.out)[1])
    assert doctor(app).code == 0
    assert direct_write(app.agent_url, WRITE) == "guarded"


@pytest.mark.parametrize("runner", ["owner_url", "superuser_url"])
@pytest.mark.long
def test_printed_sql_does_what_init_does(make_app, init, doctor, runner):
    app = make_app(TICKETS + EVENTS, install=False)
    before = app.sql(FOOTPRINT)
    printed = init(app, "--print-sql")
    assert app.sql(FOOTPRINT) == before
    assert PASSWORD not in printed.out
    psql(app, getattr(app, runner), printed.out)
    assert doctor(app).code == doctor(app, ledger=app.owner_url).code == 0
    app.sql("create table later (id int)")
    assert init(app).code == 0
    assert direct_write(app.agent_url, "insert into later values (1)") == "guarded"
    psql(app, getattr(app, runner), init(app, "--print-sql", "--remove").out)
    assert direct_write(app.agent_url, WRITE) == "committed"


def test_the_owner_can_add_partitions_after_a_superuser_ran_init(make_app, init):
    app = make_app(EVENTS, install=False)
    assert init(app, url=app.superuser_url).code == 0
    app.sql("create table events_asia partition of events for values in ('asia')")
    assert direct_write(app.agent_url, "insert into events values (1, 'asia')") == "guarded"
    assert "belongs to postgres" in init(app).err


def test_odd_names_and_several_schemas(make_app, init, doctor):
    odd, quoted = 'Bü "x", 100% \\ $$ {y}', '"Bü ""x"", 100% \\ $$ {y}"'
    app = make_app(install=False)
    role = f"{app.name} {odd}'"
    app.sql(f"create schema {quoted}; create table {quoted}.{quoted} (id serial); {TICKETS}")
    app.sql("create schema billing; create table billing.bills (id serial)")
    assert init(app, "--schema", odd, "--schema", "billing", role=role).code == 0
    url = app.cluster.url(app.name, quote(role, safe=""), PASSWORD)
    assert direct_write(url, f"insert into {quoted}.{quoted} default values") == "guarded"
    assert direct_write(url, WRITE) == "denied"
    assert "3 tables" in init(app, "--schema", "public", role=role).out
    assert doctor(app, url=url).code == 0
    app.sql("drop schema billing cascade")
    assert f"2 tables in {odd}, public" in init(app, role=role).out


def test_removal_keeps_the_ledger_and_init_restores_all(make_app, init, doctor):
    schema = TICKETS + EVENTS + "create schema billing; create table billing.bills (id int)"
    app = make_app(schema, schemas=("public", "billing"))
    app.sql(f"revoke delete on tickets from {app.role}")
    app.sql("insert into statewatch.inbox (evidence) values ('kept')")
    assert "The ledger stays" in init(app, "--remove").out
    assert "not gated" in init(app, "--remove").out
    assert "is not gated" in doctor(app).out
    assert direct_write(app.agent_url, f"{WRITE}; insert into events values (1, 'us')") == (
        "committed"
    )
    app.sql("create table billing.later (id serial)")
    assert init(app).code == doctor(app).code == 0
    assert direct_write(app.agent_url, "insert into billing.later default values") == "guarded"
    assert direct_write(app.agent_url, "delete from tickets") == "denied"
    assert app.sql("select evidence from statewatch.inbox") == [(b"kept",)]


def test_two_roles_are_gated_apart(make_app, init):
    app = make_app(TICKETS)
    second = f"{app.name}_second"
    url = app.cluster.url(app.name, second, PASSWORD)
    init(app, role=second)
    assert direct_write(url, WRITE) == direct_write(app.agent_url, WRITE) == "guarded"
    init(app, "--remove")
    assert (direct_write(url, WRITE), direct_write(app.agent_url, WRITE)) == (
        "guarded",
        "committed",
    )


def test_each_kind_of_relation_added_later(make_app, init, doctor):
    app = make_app(TICKETS + EVENTS)
    app.sql(f"""
        revoke delete on events from {app.role};
        create table events_asia partition of events for values in ('asia') partition by hash (id);
        create table events_asia_0 partition of events_asia
            for values with (modulus 1, remainder 0);
        create sequence numbers;
        create table counted (
            a serial, b int generated always as identity, c int default nextval('numbers'));
        create table urgent () inherits (tickets);
        create unlogged table scratch ();
        create view recent as table tickets;
        create materialized view totals as select count(*) from tickets;
        create view trail as table statewatch.entries;
        create view trail_again as table trail;
        create table of_extension (id int);
    """)
    run_sql(app.superuser_url, "alter extension plpgsql add table of_extension")
    assert init(app).code == doctor(app).code == 0
    expected = {
        "insert into counted default values": "guarded",
        "insert into urgent default values": "guarded",
        "insert into scratch default values": "guarded",
        "insert into recent default values": "guarded",
        "insert into events_asia_0 values (1, 'asia')": "guarded",
        "delete from events_asia_0": "denied",
        "select from totals": "committed",
        "select from trail_again": "denied",
        "insert into of_extension values (1)": "denied",
        "truncate tickets": "denied",
        "select setval('numbers', 7)": "denied",
    }
    assert {sql: direct_write(app.agent_url, sql) for sql in expected} == expected


def test_a_watched_table_becomes_a_partition_once_its_own_trigger_is_dropped(make_app, doctor):
    app = make_app(EVENTS + "create table events_asia (like events)")
    attach = "alter table events attach partition events_asia for values in ('asia')"
    with pytest.raises(psycopg.errors.DuplicateObject) as raised:
        app.sql(attach)
    app.sql(
        f"drop trigger {re.search('statewatch_[0-9a-f]+', str(raised.value))[0]} on events_asia"
    )
    app.sql(attach)
    assert doctor(app).code == 0


def test_default_privileges_do_not_reach_the_ledger(make_app, init, doctor):
    app = make_app(TICKETS, install=False)
    staff, url = login(app, "staff")
    for kind in ("tables", "sequences", "functions", "schemas"):
        app.sql(f"alter default privileges grant all on {kind} to {staff}, public")
    assert init(app).code == doctor(app).code == 0
    for sql in (
        "select from statewatch.entries",
        "delete from statewatch.unjudged",
        "select statewatch.append_evidence('')",
        "create table statewatch.mine ()",
    ):
        assert direct_write(url, sql) == "denied"
    app.sql(f"grant select on statewatch.entries to {staff}")
    init(app)
    assert direct_write(url, "select from statewatch.entries") == "committed"


@pytest.mark.parametrize(
    ("prepare", "flags", "message"),
    [
        ("", ["--schema", "public", "--schema", "biling"], 'there is no schema "biling"'),
        ("", ["--schema", "statewatch"], "Cannot watch the schema"),
        ("", ["--schema", "pg_catalog"], "Cannot watch the schema"),
        ("", ["--role", "owner"], "Cannot gate owner"),
        ("", ["--role", "x" * 64], "1 to 63 bytes"),
        ("", ["--role", "\udcff"], "printable name"),
        ("", ["--role", "pg_agent"], "is reserved"),
        ("create table theirs ()", [], "public.theirs belongs to postgres"),
        ("create schema statewatch authorization owner", [], "statewatch did not make it"),
        ("alter database {} set default_transaction_read_only = on", [], "the primary"),
    ],
)
def test_a_failure_leaves_nothing_behind(make_app, init, prepare, flags, message):
    app = make_app(TICKETS, install=False)
    run_sql(app.superuser_url, prepare.format(app.name))
    before = app.sql(FOOTPRINT)
    done = init(app, *flags)
    assert done.code == 2
    assert message in done.err
    assert app.sql(FOOTPRINT) == before


def test_an_older_schema_is_upgraded_and_a_newer_one_left_alone(make_app, init, doctor):
    app = make_app(TICKETS)
    later = own_schema.migrations() | {"database/999.sql": "create table statewatch.later ();"}
    with pytest.MonkeyPatch.context() as next_release:
        next_release.setattr("statewatch.database.schema.migrations", lambda: later)
        next_release.setattr("statewatch.database.checks.migrations", lambda: later)
        assert "An older statewatch" in doctor(app).out
        assert "Applied 1 migration " in init(app, url=app.superuser_url).out
        assert doctor(app).code == 0
    assert app.sql("select tableowner from pg_tables where tablename = 'later'") == [("owner",)]
    assert "A newer statewatch" in init(app).err
    assert doctor(app).code == 0  # as old sidecars must go on during a rollout
