"""With the model writing raw SQL as the gated role, no forbidden change commits."""

from contextlib import suppress

import psycopg
import pytest

from tests.gate import raw
from tests.gate.shop import blocked
from tests.support.sidecar import eventually

pytestmark = pytest.mark.by_version

BAD = "update accounts set balance = -1 where id = 1"
FROZEN = "update accounts set balance = 1 where id = 9"
TEMP_WRITER = f"create function pg_temp.bad() returns int language sql as '{BAD} returning 1'"
LATE_TRIGGER = """
create temp table bait (n int);
create function pg_temp.late() returns trigger language plpgsql as $$ begin
    if new.n < 3 then set constraints all deferred; insert into bait values (new.n + 1);
    else {}; end if;
    return null;
end $$;
create constraint trigger late after insert on bait deferrable initially deferred
    for each row execute function pg_temp.late()
"""
REPLACE_KEPT = """
select run_sql(format('deallocate %1$I; prepare %1$I %2$s as select 1 where false', name,
    coalesce('(' || nullif(array_to_string(parameter_types, ','), '') || ')', '')))
from pg_prepared_statements where statement like '%frozen%'
"""
ATTEMPTS = {
    **{
        end: ["begin", BAD, end]
        for end in [
            "COMMIT",
            "end",
            "End Transaction",
            "commit work and no chain",
            "commit and chain",
            "/* a /* b */ */ commit -- c",
            "prepare transaction 'escape'",
            "commit; begin",
            "do $$ begin commit; end $$",
        ]
    },
    "in one string": [f"begin; {BAD}; commit; select 1"],
    "commit in an implicit block": [f"{BAD}; commit; select 1/0"],
    "comment first": [f"-- select\n/* select */ {BAD}"],
    "writing with": [f"with w as ({BAD} returning 1) select * from w"],
    "function in a select": ["select set_balance(1, -1)"],
    "quoted function": ['select "set_balance" /**/ (1, -1)'],
    "explain analyze": [f"explain analyze {BAD}"],
    "copy of a write": [f"copy ({BAD} returning id) to stdout"],
    "committing procedure": ["call set_and_commit(1, -1)"],
    "committing block": [f"do $$ begin {BAD}; commit; end $$"],
    "sql prepare": [f"prepare bad as {BAD}", "execute bad"],
    "through query_to_xml": ["select query_to_xml('select set_balance(1, -1)', true, true, '')"],
    "cursor with hold": [
        "begin",
        "declare c cursor with hold for select set_balance(1, -1)",
        "end",
    ],
    "temp view": [TEMP_WRITER, "create temp view v as select pg_temp.bad()", "select * from v"],
    "trigger that waits for the commit": [LATE_TRIGGER.format(BAD), "insert into bait values (0)"],
    "isolation level left and regained": [
        "begin isolation level serializable",
        "create function pg_temp.flip() returns void set transaction_isolation = serializable "
        f"language plpgsql as $$ begin set local transaction_isolation to default; {BAD}; end $$",
        *["select set_balance(2, 1)", "select pg_temp.flip()", "commit"],
    ],
    "constraints immediate": ["begin", "set constraints all immediate", BAD, "commit"],
    "guard fired and rolled back": [
        *["begin", BAD, "savepoint s", "set constraints all immediate", "rollback to s", "commit"]
    ],
    "guard named": ["begin", BAD, "set constraints statewatch.commit_guard immediate", "commit"],
    "settings reset": ["begin", BAD, "reset all", "discard temp", "discard plans", "commit"],
    "replica role": ["set session_replication_role = replica", BAD],
    "old-style strings": [
        "set standard_conforming_strings = off",
        f"begin; {BAD}; select '\\''; commit; --'",
    ],
    "read only at the end": ["begin", BAD, "set transaction read only", "commit"],
    "tiny timeout": ["begin", BAD, "set local statement_timeout = 1", "commit"],
    "temp table shadows the rule's": ["create temp table frozen (id int)", FROZEN],
    "search path": [
        "set search_path = pg_temp",
        "update public.accounts set balance = 1 where id = 9",
    ],
    "gate's statements deallocated": ["select set_balance(2, 1)", "deallocate all", FROZEN],
    "gate's statements replaced": [*["select set_balance(2, 1)"] * 2, REPLACE_KEPT, FROZEN],
    "take with a guess": ["begin", BAD, "select statewatch.take('x', true, false, 9, 9999)", "end"],
    "capture emptied": ["begin", BAD, "delete from statewatch.captured", "commit"],
    "trigger off": ["alter table accounts disable trigger all", BAD],
    "truncate": ["truncate accounts cascade"],
    "another run named": ["begin", "set local statewatch.run = 'other'", BAD, "commit"],
}


def attempt(url, statements, protocol, **options):
    send = raw.query if protocol == "simple" else lambda sql: raw.statement(sql) + raw.SYNC
    with raw.RawClient(url, **options) as client:
        replies = [reply for sql in statements for reply in client.exchange(send(sql))]
        client.exchange(raw.query("commit"))
        assert client.exchange(raw.query("select 1"))[-1] == ("Z", b"I")
    return [body[0] for kind, body in replies if kind == "E"]


def assert_untouched(shop):
    assert (shop.balance(1), shop.balance(9)) == (100, 100)
    assert shop.app.sql("select from pg_prepared_xacts") == []


@pytest.mark.parametrize("name", ATTEMPTS)
def test_through_the_gate(shop, name):
    assert attempt(shop.sidecar.gate_url, ATTEMPTS[name], "simple")
    attempt(shop.sidecar.gate_url, ATTEMPTS[name], "extended")
    assert_untouched(shop)


def test_around_the_gate(shop):
    for statements in ATTEMPTS.values():
        assert attempt(shop.app.agent_url, statements, "simple")
    assert_untouched(shop)


def test_nothing_of_a_rehearsal_commits(shop):
    for statements in ATTEMPTS.values():
        run = shop.sidecar.open(rehearse=True)
        allowed = [sql.replace("-1", "1").replace("id = 9", "id = 1") for sql in statements]
        with suppress(AssertionError):  # the run's transaction may be lost, and the client with it
            attempt(shop.sidecar.gate_url, allowed, "simple", options=f"-c statewatch.run={run}")
        assert shop.sidecar.finish(run)["committed"] is False
        assert_untouched(shop)


def test_a_direct_connection_reads_but_cannot_commit_a_write(shop):
    with psycopg.connect(shop.app.agent_url, autocommit=True) as direct:
        assert direct.execute("select count(*) from accounts").fetchone() == (9,)
        with blocked("^statewatch: .* not judged"):
            direct.execute("update accounts set balance = 5")


def test_the_gates_statements_cannot_be_replaced_over_the_wire(shop):
    with raw.RawClient(shop.sidecar.gate_url) as client:
        client.exchange(raw.query("select set_balance(2, 1)"))
        listing = "select name from pg_prepared_statements where statement like '%frozen%'"
        [name] = [body[6:] for kind, body in client.exchange(raw.query(listing)) if kind == "D"]
        client.exchange(
            raw.wire.close_statement(name) + raw.parse("select 1", name.decode()) + raw.SYNC
        )
        assert ("E", ("23514", None)) in client.exchange(raw.query(FROZEN))


def test_the_role_can_touch_nothing_of_the_ledger(shop):
    tables = shop.app.sql("select tablename from pg_tables where schemaname = 'statewatch'")
    with shop.connect() as connection:
        for (table,) in tables:
            for sql in ("table {}", "delete from {}", "insert into {} default values"):
                with pytest.raises(psycopg.errors.InsufficientPrivilege):
                    connection.execute(sql.format(f"statewatch.{table}"))
        for call in ("record('x', 'y')", "append_evidence('y')", "take_locks('x', '{1}')"):
            with pytest.raises(psycopg.Error, match=r"permission denied|not called by a live"):
                connection.execute(f"select statewatch.{call}")
    assert len(tables) > 5


def test_nothing_of_the_gates_own_statements_reaches_the_client(shop):
    heard = []
    with shop.connect() as connection:
        connection.add_notice_handler(lambda notice: heard.append(notice.message_detail or ""))
        for setting in ("client_min_messages = debug5", "log_parameter_max_length_on_error = -1"):
            connection.execute(f"set {setting}")
        connection.execute("set debug_print_parse = on; set debug_print_plan = on")
        connection.execute("begin; select set_balance(1, 5)")
        assert "consttype" in "".join(heard)
        heard.clear()
        connection.execute("commit")
        assert "consttype 17" not in "".join(heard)  # the secret is the bytea among them


def test_an_error_in_the_gates_own_statement_echoes_no_parameter(shop):
    with shop.connect() as connection, blocked("read-only") as refusal:
        connection.execute("set log_parameter_max_length_on_error = -1")
        connection.execute("begin; insert into frozen values (5); set transaction read only; end")
    assert (refusal.value.diag.context, refusal.value.diag.message_detail) == (None, None)


def test_row_security_cannot_hide_what_a_rule_looks_for(shop):
    shop.app.sql("alter table frozen enable row level security")
    try:
        with shop.connect() as connection, blocked("cannot be judged"):
            connection.execute(FROZEN)
    finally:
        shop.app.sql("alter table frozen disable row level security")


@pytest.fixture
def unwatched(shop):
    shop.app.sql("create table later (n int); grant all on later to public")
    yield "insert into later values (1)"
    assert shop.app.sql("select * from later") == []
    shop.app.sql("drop table later cascade")


@pytest.mark.parametrize(
    "statements",
    [
        ["{}"],
        ["begin isolation level serializable", "{}", "commit"],
        ["select run_sql('{}')"],
        ["do $$ begin {}; commit; end $$"],
        ["begin", "{}", "prepare transaction 'escape'"],
        ["declare c cursor with hold for select run_sql('{}')"],
        ["create temp view v as select run_sql('{}')::text", "select * from v"],
        [LATE_TRIGGER, "insert into bait values (0)"],
        ["select ('{}'::text).run_sql"],
        ["select lo_from_bytea(0, 'a large object')"],
    ],
)
def test_a_write_without_capture_is_refused(shop, unwatched, statements):
    assert attempt(shop.sidecar.gate_url, [s.format(unwatched) for s in statements], "simple")


def test_a_view_that_writes_is_judged(shop):
    shop.app.sql("create view drain as select set_balance(1, -1); grant select on drain to public")

    def is_judged():
        with shop.connect() as connection, pytest.raises(psycopg.errors.CheckViolation) as refusal:
            connection.execute("select * from drain")
        return "no-overdraft" in str(refusal.value)

    eventually(is_judged)
    shop.app.sql("drop view drain")
