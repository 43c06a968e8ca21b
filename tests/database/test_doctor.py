"""What `doctor` reports, and `serve` refuses to start on."""

import json
import re
import socket

import pytest

from statewatch.core.errors import BadInput
from statewatch.database.cluster import free_port
from statewatch.database.connections import connection_options
from tests.database.support import EVENTS, TICKETS, direct_write, run_sql
from tests.support.application import PASSWORD
from tests.support.sidecar import statewatch

SCHEMA = f"""{TICKETS} {EVENTS}
create table "Odd, name" (id int); create table a (); create table b ();
create schema archive; create table archive.old ();
create schema extensions; create extension citext schema extensions;
"""
POLICY = """
version: 1
name: no-solving
require:
  - {name: stays-open, table: tickets, check: new.status <> 'solved'}
"""


@pytest.fixture(scope="module")
def shared(make_module_app):
    """Its role is a member of `team`, and that of `staff`."""
    app = make_module_app(SCHEMA)
    app.names = {"me": app.role, "team": f'"{app.name} team"', "staff": f"{app.name}_staff"}
    as_dba(app, "create role {staff}; create role {team} noinherit in role {staff}")
    return app


def as_dba(app, sql):
    run_sql(app.superuser_url, sql.format(**app.names, database=app.name))


@pytest.mark.parametrize(
    ("grant", "undo", "cause"),
    [
        ("grant postgres to {me}", "", "the superuser postgres"),
        ("alter role {staff} superuser", "alter role {staff} nosuperuser", "the superuser"),
        ("alter table a owner to {staff}", "alter table a owner to owner", "the owner of public.a"),
        ("alter role {me} createrole", "", "create and join roles"),
        ("alter role {staff} createrole", "alter role {staff} nocreaterole", "create and join"),
        ("alter role {me} replication", "", "copy the whole cluster"),
        ("grant pg_write_all_data to {me}", "", "pg_write_all_data"),
        ("grant pg_execute_server_program to {me}", "", "pg_execute_server_program"),
        ("grant pg_read_all_data to {staff}", "revoke pg_read_all_data from {staff}", "pg_read"),
        ("grant statewatch_ledger to {me}", "", "a member of statewatch_ledger"),
        ('grant truncate on "Odd, name" to {me}', "", 'TRUNCATE public."Odd, name"'),
        ("grant truncate on events_eu to {staff}", "", "TRUNCATE public.events_eu"),
        ("grant truncate on archive.old to public", "", "TRUNCATE archive.old"),
        ("grant trigger on tickets to {team}", "", "triggers of public.tickets"),
        ("grant all on all tables in schema public to {me}", "", "and 2 more"),
        ("grant create on schema public to public", "", "create objects in schema public"),
        ("grant create on schema extensions to {team}", "", "create objects in schema extensions"),
        ("grant create on schema statewatch to {staff}", "", "in schema statewatch"),
        ("grant alter system on parameter archive_command to {me}", "", "archive_command"),
        ("grant delete on statewatch.unjudged to {staff}", "", "statewatch.unjudged"),
        ("grant select (digest) on statewatch.gate_keys to {me}", "", "statewatch.gate_keys"),
        ("grant execute on function statewatch.append_evidence to public", "", "append_evidence"),
    ],
)
@pytest.mark.long
def test_each_power_is_named_with_a_fix_that_works(shared, doctor, grant, undo, cause):
    as_dba(shared, f"grant {{team}} to {{me}}; {grant}")
    found = doctor(shared)
    for fix in re.findall(r"Run: (.*;)", found.out):
        run_sql(shared.superuser_url, fix)
    fixed = doctor(shared)
    as_dba(shared, undo)
    assert found.code == 1
    assert cause in found.out
    assert fixed.code == 0, fixed.out


def test_serve_refuses_a_role_that_could_replace_an_extensions_operator(shared):
    as_dba(shared, "grant create on schema extensions to {me}")
    listeners = [f"--{name}-listen=127.0.0.1:0" for name in ("pg", "http", "metrics")]
    urls = ["--database", shared.agent_url, "--ledger", shared.ledger_url]
    refused = statewatch("serve", *urls, *listeners, timeout=60)
    as_dba(shared, "revoke create on schema extensions from {me}")
    assert refused.returncode == 2
    assert f"REVOKE CREATE ON SCHEMA extensions FROM {shared.role};" in refused.stderr


@pytest.mark.parametrize(
    "power",
    [
        "alter role {0} superuser",
        "alter table tickets owner to {0}",
        "alter database {1} owner to {0}",
    ],
)
@pytest.mark.by_version
@pytest.mark.long
def test_a_superuser_or_owner_is_told_to_use_another_login(make_app, init, doctor, power):
    app = make_app(TICKETS)
    run_sql(app.superuser_url, power.format(app.role, app.name))
    found, warned = doctor(app), init(app, url=app.superuser_url)
    run_sql(app.superuser_url, f"alter role {app.role} nosuperuser")
    assert "init --role NEW_ROLE" in found.out
    assert "serve will refuse this role" in warned.err


@pytest.mark.by_version
def test_an_ordinary_application_role_is_sound(make_app, doctor):
    app = make_app(TICKETS + "create extension citext; create schema own")
    run_sql(
        app.superuser_url,
        f"""create role {app.name}_rw role {app.role};
        grant select, insert, update, delete, references on tickets to {app.name}_rw;
        grant all on all sequences in schema public to {app.role};
        grant execute on all functions in schema public to {app.role};
        grant all on database {app.name} to {app.role};
        grant all on schema own to {app.role};
        grant pg_monitor to {app.role};
        alter role {app.role} bypassrls createdb;
        alter role {app.role} set search_path = own""",
    )
    report = json.loads(doctor(app, "--json").out)
    run_sql(app.superuser_url, f"revoke pg_monitor from {app.role}")
    assert report["ok"] is True
    names = [check["check"] for check in report["checks"] if check["ok"]]
    assert names == ["database", "role", "capture", "ledger", "policies"]


@pytest.mark.parametrize(
    ("drift", "problem"),
    [
        ("create table later (id int)", "public.later has no capture"),
        ("alter table tickets disable trigger user", "public.tickets has no capture"),
        ("alter table tickets enable trigger user", "public.tickets has no capture"),
        ("alter table events_us disable trigger user", "public.events_us has no capture"),
        ("alter table events detach partition events_eu", "public.events_eu has no capture"),
        ("alter table statewatch.unjudged disable trigger user", "guard has been disabled"),
    ],
)
@pytest.mark.long
def test_init_repairs_drift(make_app, init, doctor, drift, problem):
    app = make_app(TICKETS + EVENTS)
    app.sql(drift)
    found = doctor(app, "--json")
    [said] = [text for check in json.loads(found.out)["checks"] for text in check["problems"]]
    assert found.code == 1
    assert problem in said
    assert f"statewatch init --database OWNER_URL --role {app.role}" in said
    assert init(app).code == doctor(app).code == 0
    assert direct_write(app.agent_url, "insert into events values (1, 'us')") == "guarded"


def test_a_writable_table_outside_the_watched_schemas(make_app, init, doctor):
    app = make_app(SCHEMA)
    app.sql(f"grant insert on archive.old to {app.role}")
    assert "archive.old has no capture" in doctor(app).out
    assert init(app, "--schema", "archive").code == doctor(app).code == 0


def test_a_policy_that_a_migration_broke(make_app, doctor, tmp_path):
    app, policy = make_app(TICKETS), tmp_path / "policy.yaml"
    policy.write_text(POLICY)
    assert doctor(app, "--policies", policy).code == 0
    app.sql("alter table tickets rename status to state")
    found = doctor(app, "--policies", policy)
    assert found.code == 1
    assert re.search(r"policy\.yaml:5: .*status", found.out)


@pytest.mark.long
def test_any_locale_can_print_any_name(make_app):
    app = make_app()
    app.sql('create table "größe" ()')
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    urls = ["--database", app.agent_url, "--ledger", app.ledger_url]
    done = statewatch("doctor", *urls, "--json", env=plain, encoding="utf-8")
    assert (done.returncode, done.stderr) == (1, "")
    assert "größe" in json.loads(done.stdout)["checks"][2]["problems"][0]


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://agent:hunter@2secret@127.0.0.1/app",
        "postgresql://agent:hunter@@127.0.0.1/app",
        "postgresql://agent:hunter/2secret@127.0.0.1/app",
        "postgresql://127.0.0.1:1/2secret@127.0.0.1/app",
        "postgresql://agent:hunter%2secret@127.0.0.1/app",
        "postgresql://agent:2secret@127.0.0.1:99999/app",
        "postgresql://agent:2secret@a..b/app",
        "postgresql://agent:2secret\udcff@127.0.0.1/app",
        "postgresql+psycopg://agent:2secret@127.0.0.1/app",
        "2secret",
    ],
)
def test_a_malformed_url_is_not_quoted(url):
    with pytest.raises(BadInput, match="Cannot read the URL of the database") as raised:
        connection_options(url)
    assert "2secret" not in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://agent:p%40ss%2F@[::1]:5,127.0.0.1/a%40b?application_name=me@work",
        "postgresql:///app?host=/run/postgresql&user=me@corp",
        "host=127.0.0.1 user=me@corp password='a/b@c' dbname=app",
    ],
)
def test_an_unusual_url_is_accepted(url):
    assert connection_options(url)["dbname"] in ("app", "a@b")


@pytest.fixture(scope="module")
def mistakes(shared, make_module_app):
    """Flags of `serve` that override sound ones, and what it says to each."""
    bare, other, cluster = make_module_app(install=False), make_module_app(), shared.cluster
    nobody = f"postgresql://agent:{PASSWORD}@127.0.0.1:{free_port()}/app"
    return {
        "before init": ("--database", bare.owner_url, "statewatch init --database OWNER_URL"),
        "no role yet": ("--database", bare.agent_url, "`statewatch init` creates"),
        "unreachable": ("--database", nobody, "that PostgreSQL is running"),
        "owner": ("--database", shared.owner_url, "the owner of"),
        "malformed": ("--ledger", shared.ledger_url.replace("@", "%@"), "URL of the ledger"),
        "password": (
            "--ledger",
            cluster.url(shared.name, "statewatch_ledger", f"{PASSWORD}x"),
            "Check the user and password",
        ),
        "no ledger there": ("--ledger", bare.ledger_url, "the database of --database"),
        "other ledger": ("--ledger", other.ledger_url, "different databases"),
        "gated ledger": ("--ledger", shared.agent_url, "the login statewatch_ledger"),
    }


@pytest.mark.parametrize(
    "name", ["before init", "no role yet", "unreachable", "owner", "password", "other ledger"]
)
def test_serve_stops_with_one_message(shared, mistakes, name):
    flag, value, message = mistakes[name]
    assert message in refusal_of_serve(shared, flag, value)


def test_serve_names_a_port_in_use(shared):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        said = refusal_of_serve(shared, "--pg-listen", address)
    assert f"{address}: address already in use. Choose another address with --pg-listen" in said


def refusal_of_serve(app, *flags):
    sound = ["--database", app.agent_url, "--ledger", app.ledger_url]
    sound += [f"--{door}-listen=127.0.0.1:0" for door in ("pg", "http", "metrics")]
    done = statewatch("serve", *sound, *flags, timeout=90)
    [line] = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 2
    assert PASSWORD not in line
    return line


def test_doctor_says_the_same(shared, mistakes, doctor):
    for flag, value, message in mistakes.values():
        found = doctor(shared, flag, value)
        assert found.code == 1
        assert message in found.out
        assert PASSWORD not in found.out


def test_a_low_connection_limit(make_app, doctor):
    app = make_app(TICKETS)
    for limit, words in ((1, "Raise its CONNECTION LIMIT"), (4, "a CONNECTION LIMIT of 4")):
        app.sql(f"alter role {app.role} connection limit {limit}")
        found = doctor(app)
        assert found.code == 1 and words in found.out
    app.sql(re.search(r"ALTER ROLE .*?;", found.out)[0])
    assert doctor(app).code == 0
