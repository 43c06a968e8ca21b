"""Choosing and excluding tables, and what the database writes by itself."""

import re

import psycopg
import pytest

from statewatch.database.selection import TableGlob
from tests.database.support import EVENTS, QUEUE, TICKETS, advised_flags, direct_write, run_sql

GUARD = """
version: 1
name: guard
mode: enforce
require:
  - {name: stays-open, table: tickets, op: [insert, update], check: new.status <> 'solved'}
"""
SCRATCH = """
create function with_scratch() returns void language plpgsql security definer as $$ begin
    execute 'create table scratch (id int primary key, note text)';
    execute 'insert into scratch values (1, repeat(random()::text, 5000))';
    execute 'drop table scratch';
end $$;
create materialized view totals as select 1 as one, count(*) from tickets;
create unique index on totals (one);
create function refresh() returns void language sql security definer
    as 'refresh materialized view concurrently totals';
"""
AUDIT = """
create schema audit;
create type audit.op as enum ('INSERT', 'UPDATE');
create table audit.log (id serial primary key, op audit.op);
create table audit.logins (id serial);
create function audit.note() returns trigger language plpgsql security definer as $$ begin
    insert into audit.log (op) values (tg_op::audit.op);
    return null;
end $$;
create trigger audited after insert on {} for each row execute function audit.note();
"""
HOOK = """
create function hook() returns trigger language plpgsql
    as $$ begin perform net.post('/changed'); return null; end $$;
create trigger hook after insert on tickets for each row execute function hook();
"""
WRITE = "insert into tickets (status) values ('open')"


@pytest.fixture(scope="module")
def sidecar(make_module_app, serve_module):
    return serve_module(make_module_app(TICKETS + SCRATCH), GUARD)


def watched(app):
    found = app.sql("select tgrelid::regclass::text from pg_trigger where tgname ~ '^statewatch_'")
    return {name for (name,) in found}


def played(sidecar, sql, **run):
    """The verdict of a run that sends this, and the tables that it changed."""
    run_id = sidecar.open(**run)
    with sidecar.connect(run_id) as connection:
        connection.execute(sql)
    ended = sidecar.finish(run_id)
    return ended["verdict"], sorted(change["table"] for change in ended["changes"])


def refusal(sidecar, sql):
    with sidecar.connect() as connection, pytest.raises(psycopg.errors.CheckViolation) as refused:
        connection.execute(sql)
    return refused.value.diag.message_primary


@pytest.mark.by_version
@pytest.mark.parametrize(
    "scratch",
    [
        "create temp table t (id int primary key, x text); insert into t values (1); drop table t",
        "create temp table t on commit drop as select 1",
        "create temp table t as select 1; discard temp",
        "savepoint s; create temp table t as select 1; rollback to s",
        "select with_scratch()",
        "select refresh()",
    ],
)
@pytest.mark.parametrize("level", ["read committed", "repeatable read"])
def test_scratch_relations_are_no_change(sidecar, scratch, level):
    sql = f"begin isolation level {level}; {WRITE}; {scratch}; commit"
    assert played(sidecar, sql) == ("pass", ["tickets"])


def test_a_table_newer_than_the_snapshot_is_not_taken_for_scratch(sidecar):
    with sidecar.connect() as connection:
        connection.execute("begin isolation level repeatable read; select from tickets")
        sidecar.app.sql("create table newer (id int); grant insert on newer to public")
        with pytest.raises(psycopg.Error, match=r"public\.newer, which has no capture"):
            connection.execute("insert into newer values (1); commit")
    sidecar.app.sql("drop table newer")


def test_a_write_to_an_excluded_table_passes(sidecar, init, doctor, tmp_path):
    app = sidecar.app
    app.sql("create table cache (id serial);" + EVENTS)
    assert init(app).code == init(app, "--exclude", "cach?", "--exclude", "public.events").code == 0
    assert init(app, "--exclude", "tmp_*").code == 0
    app.sql("create table tmp_later (id int); grant insert, truncate on tmp_later to public")
    assert watched(app) == {"tickets"}
    writes = "insert into cache default values; insert into events values (1, 'eu'); "
    assert played(sidecar, writes + "insert into tmp_later values (1)", expect=[]) == ("pass", [])
    assert "stays-open" in refusal(sidecar, "delete from cache;" + WRITE.replace("open", "solved"))
    assert "3 left unwatched on purpose" in doctor(app).out
    app.sql(f"grant trigger on cache to {app.role}")  # its code could run as a definer's owner
    assert "REVOKE TRIGGER" in doctor(app).out
    app.sql(f"revoke trigger on cache from {app.role}")
    # A rule on it could never apply.
    (policy := tmp_path / "cache.yaml").write_text(GUARD.replace("tickets", "cache"))
    assert "cache" in doctor(app, "--policies", policy).out.partition("FAIL policies")[2]
    wish = [{"table": "cache", "op": "insert"}]
    assert played(sidecar, "insert into cache default values", expect=wish) == ("error", [])


@pytest.mark.parametrize(
    ("prepare", "write", "table"),
    [
        ("create table later (id int)", "insert into later values (1)", "public.later"),
        (
            'create schema "a.b"; grant usage on schema "a.b" to public; '
            'create table "a.b"."C*" ()',
            'insert into "a.b"."C*" default values',
            '"a.b"."C*"',
        ),
        (
            "create table theirs (id int); alter table theirs owner to postgres",
            "insert into theirs values (1)",
            "public.theirs",
        ),
        ("", "select lo_from_bytea(0, 'x')", "pg_largeobject"),
    ],
)
def test_a_refusal_names_the_table_and_its_advice_works(sidecar, init, prepare, write, table):
    if prepare:
        script = f"{prepare}; grant insert on {table} to public"
        run_sql(
            sidecar.app.superuser_url, script if "theirs" in table else "set role owner;" + script
        )
    said = refusal(sidecar, write)
    assert f"it wrote to {table}, which has no capture" in said
    [flags] = advised_flags(said)
    assert init(sidecar.app, *flags).code == 0
    assert played(sidecar, write)[0] == "pass"


def test_an_audit_trail_gets_capture_and_no_grant(sidecar, init, doctor):
    app = sidecar.app
    app.sql("create table notes (id int)")
    init(app)
    app.sql(AUDIT.format("notes"))
    assert "audit.log has no capture" in doctor(app).out
    assert "it wrote to audit.log" in refusal(sidecar, "insert into notes values (1)")
    assert "gets no right on it" in init(app, "--schema", "audit").err
    assert init(app).code == doctor(app).code == 0
    expect = [
        {"table": "notes", "op": "insert", "values": {"id": 2}},
        {"table": "audit.log", "op": "insert", "values": {"op": "INSERT"}},
    ]
    ended = played(sidecar, "insert into notes values (2)", expect=expect)
    assert ended == ("pass", ["audit.log", "notes"])
    for sql in (
        "delete from audit.log",
        "table audit.logins",
        "select nextval('audit.log_id_seq')",
    ):
        assert direct_write(app.agent_url, sql) == "denied"


def test_a_first_init_spares_just_the_trail(make_app):
    app = make_app(TICKETS + AUDIT.format("tickets"), schemas=("public", "audit"))
    assert direct_write(app.agent_url, "delete from audit.log") == "denied"
    assert direct_write(app.agent_url, "insert into audit.logins default values") == "guarded"
    app.sql("""
        create table audit.later (id int);
        create or replace function audit.note() returns trigger language plpgsql security definer
            as $$ begin insert into audit.later values (1); return null; end $$
    """)
    app.install()
    assert direct_write(app.agent_url, "delete from audit.later") == "denied"


def test_an_excluded_trail_is_not_granted(make_app, init):
    app = make_app(TICKETS + AUDIT.format("tickets").replace("audit.", "public."), install=False)
    assert init(app, "--exclude", "log*").code == 0
    assert direct_write(app.agent_url, "delete from log") == "denied"
    assert direct_write(app.agent_url, "insert into logins default values") == "committed"


def test_an_extensions_table_that_a_trigger_writes(make_app, init, doctor, serve):
    app = make_app(TICKETS, install=False)
    run_sql(app.superuser_url, QUEUE)
    app.sql(HOOK)
    assert "net.queue has no capture" in init(app).err
    [flags] = advised_flags(doctor(app).out)
    assert init(app, *flags).code == doctor(app).code == 0
    assert played(serve(app, GUARD), WRITE) == ("pass", ["tickets"])
    assert app.sql("select url from net.queue") == [("/changed",)]


@pytest.mark.by_version
def test_doctor_finds_each_way_to_a_table_without_capture(make_app, init, doctor):
    ways = ["by_cascade", "by_rule", "by_view", "by_function", "by_path", "by_chain"]
    tables = "".join(f"create table far.{name} (id int);" for name in [*ways, "only_read"])
    app = make_app(f"""
        {TICKETS} create schema far; {tables} create schema years; create table years.of_2026 ();
        alter table far.by_cascade add foreign key (id) references tickets on delete cascade;
        create rule also as on update to tickets do also insert into far.by_rule values (1);
        create view near as select * from far.by_view where id in (select id from far.only_read);
        create function callable() returns void language sql security definer
            begin atomic delete from far.by_function; end;
        create function noted() returns trigger language plpgsql security definer
            set search_path = far as $$ begin
                -- insert into only_read
                perform from only_read for update;
                UPDATE By_Path set id = 1;
                execute format('insert into years.%I default values', 'of_2026');
                return null;
            end $$;
        create trigger noted after insert on tickets execute function noted();
        create function chained() returns trigger language plpgsql
            as $$ begin insert into "far"."by_chain" values (1); return null; end $$;
        create trigger chained after update on far.by_path execute function chained();
    """)
    found = doctor(app).out
    named = {line.split()[2] for line in found.splitlines() if "has no capture" in line}
    assert named == {f"far.{way}" for way in ways} | {"years.of_2026"}
    for flags in {tuple(flags) for flags in advised_flags(found)}:
        assert init(app, *flags).code == 0
    assert doctor(app).code == 0
    assert direct_write(app.agent_url, "delete from far.by_view") == "denied"


def test_only_the_chosen_tables_are_watched_and_granted(make_app, init, doctor):
    tables = "create table users (id serial); create view everyone as table users;"
    billing = "create schema billing; create table billing.bills (); create table billing.old ();"
    app = make_app(TICKETS + EVENTS + tables + billing, install=False)
    assert init(app, "--table", "tick*", "--table", "billing.bills").code == doctor(app).code == 0
    assert watched(app) == {"tickets", "billing.bills"}
    assert direct_write(app.agent_url, WRITE) == "guarded"
    for sql in ("delete from users", "delete from everyone", "select nextval('users_id_seq')"):
        assert direct_write(app.agent_url, sql) == "denied"
    assert init(app, "--remove").code == init(app).code == init(app, "--table", "events").code == 0
    assert watched(app) == {"tickets", "billing.bills", "events", "events_eu", "events_us"}
    assert init(app, "--reset", "--exclude", "events", "--exclude", "billing.*").code == 0
    assert watched(app) == {"tickets", "users"}
    assert direct_write(app.agent_url, "insert into users default values") == "guarded"
    for flags, message in [
        (["--table", "tikets"], "matches no table in public, billing"),
        (["--table", "events"], "is excluded"),
        (["--exclude", "a.b.c"], "Cannot read --exclude"),
        (["--exclude", "[z-a]"], "Cannot read --exclude"),
        (["--exclude", ""], "Cannot read --exclude"),
        (["--remove", "--table", "users"], "takes all capture off"),
    ]:
        done = init(app, *flags)
        assert (done.code, message in done.err) == (2, True), done.err
    assert watched(app) == {"tickets", "users"}


def test_a_glob_means_the_same_to_python_and_postgresql(sidecar):
    names = ["a", "ab", "a b", "a.b", "a*", "a\\b", "a$", "(a|b)", "ä-1", "a\nb", "a\n", "[", "A"]
    globs = ["a", "a?", "a*", '"a*"', "a b", '"a.b"', "a\\b", "a$", "(a|b)", "?-[0-9]", "[!a]", "["]
    for text in globs:
        glob = TableGlob.parse("exclude", text)
        query = "select name from unnest(%s::text[]) name where name ~ %s"
        found = [name for (name,) in sidecar.app.sql(query, [names, glob.table_pattern])]
        assert found == [name for name in names if glob.matches("public", name)] != [], text


@pytest.mark.parametrize(
    ("lack", "cause"),
    [
        ("revoke usage on schema public from public, {}", "may not use that schema"),
        ("revoke all on tickets_id_seq from {}", "draw their numbers"),
        ("alter table tickets enable row level security", "can see no row"),
    ],
)
@pytest.mark.long
def test_doctor_names_a_missing_right(make_app, doctor, lack, cause):
    app = make_app(TICKETS)
    app.sql(lack.format(app.role))
    [said] = [line for line in doctor(app).out.splitlines() if cause in line]
    app.sql(said.rpartition(": ")[2])
    assert doctor(app).code == 0
    assert direct_write(app.agent_url, WRITE) == "guarded"


@pytest.mark.by_version
def test_doctor_names_the_rights_that_triggers_and_defaults_need(make_app, init, doctor):
    app = make_app(f"""
        {TICKETS} {AUDIT.format("tickets").replace("security definer", "")}
        create function label() returns text return 'new';
        revoke all on function label from public;
        alter table tickets add label text default label();
        create table closed (id int);
        create function unreached() returns trigger language plpgsql
            as 'begin delete from audit.logins; return null; end';
        create trigger unreached after delete on closed for each row execute function unreached();
    """)
    app.sql(f"revoke delete on closed from {app.role}")
    assert init(app, "--schema", "audit", "--no-grant", "audit.*").code == 0
    found = doctor(app)
    assert (found.code, direct_write(app.agent_url, WRITE)) == (1, "denied")
    assert "audited on public.tickets needs INSERT on audit.log" in found.out
    for fix in re.findall(r"Run: (.*;)", found.out):
        app.sql(fix)
    assert (doctor(app).code, direct_write(app.agent_url, WRITE)) == (0, "guarded")
    assert direct_write(app.agent_url, "delete from audit.logins") == "denied"


@pytest.mark.parametrize("login", ["owner_url", "agent_url"])
def test_policy_check_knows_what_is_excluded(make_app, init, command, tmp_path, login):
    app, policy = make_app(TICKETS), tmp_path / "policy.yaml"
    app.sql("create table other (id int)")
    policy.write_text(GUARD)
    check = ["policy", "check", policy, "--database", getattr(app, login)]
    assert command(*check).code == 0
    assert init(app, "--exclude", "tickets").code == 0
    assert "there is no watched table `tickets`" in command(*check).out
